package kubeinit

import (
	"slices"
	"strings"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit/v1beta4"
)

// ArgValue returns the last value of a flag, and whether it is given at all.
func ArgValue(args []v1beta4.Arg, name string) (string, bool) {
	for _, arg := range slices.Backward(args) {
		if arg.Name == name {
			return arg.Value, true
		}
	}
	return "", false
}

// Flags returns the defaults and the user's flags as --name=value, sorted by name. A user's flag
// replaces the default of that name, and repeats keep the user's order.
func Flags(defaults map[string]string, extra []v1beta4.Arg) []string {
	args := slices.Clone(extra)
	for name, value := range defaults {
		if _, replaced := ArgValue(extra, name); !replaced {
			args = append(args, v1beta4.Arg{Name: name, Value: value})
		}
	}
	slices.SortStableFunc(args, func(a, b v1beta4.Arg) int { return strings.Compare(a.Name, b.Name) })
	flags := make([]string, len(args))
	for i, arg := range args {
		flags[i] = "--" + arg.Name + "=" + arg.Value
	}
	return flags
}

// ParseFlags is the inverse of Flags. It skips words that are not of the form --name=value.
func ParseFlags(words []string) []v1beta4.Arg {
	var args []v1beta4.Arg
	for _, word := range words {
		flag, dashed := strings.CutPrefix(word, "--")
		if name, value, assigned := strings.Cut(flag, "="); dashed && assigned {
			args = append(args, v1beta4.Arg{Name: name, Value: value})
		}
	}
	return args
}

// ComponentOf returns the section of the configuration for the API server, controller manager or scheduler, and nil for any other name.
func ComponentOf(cluster *v1beta4.ClusterConfiguration, component string) *v1beta4.Component {
	return map[string]*v1beta4.Component{APIServer: &cluster.APIServer.Component, ControllerManager: &cluster.ControllerManager, Scheduler: &cluster.Scheduler}[component]
}
