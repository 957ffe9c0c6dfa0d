package health

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/podmanifest"
	"github.com/kubeinit/kubeinit/app/phases/kubelet"
	"github.com/kubeinit/kubeinit/app/util/event"
	"github.com/kubeinit/kubeinit/app/util/host"
)

// Failure is a component that will not come up until someone changes something.
type Failure struct {
	Component string
	// Log holds the lines of its own log that say why.
	Log []string
	// Advice says what to do, in whole sentences.
	Advice string
	// Permanent means that the log names a cause that no further start will get past.
	Permanent bool

	recoverable bool
}

// MayRecover reports whether the next start may succeed with nothing changed: the component had
// been running before it exited, or it lacked only something that it depends on.
func (f *Failure) MayRecover() bool { return f.recoverable }

func (f *Failure) Error() string {
	text := f.Component + " cannot start."
	if len(f.Log) > 0 {
		text += " It says:\n    " + strings.Join(f.Log, "\n    ")
	}
	return text + "\n  " + strings.ReplaceAll(f.Advice, "\n", "\n  ")
}

func (f *Failure) lastLine() string {
	if len(f.Log) == 0 {
		return "its log is empty"
	}
	return f.Log[len(f.Log)-1]
}

// UnitFailure returns the failure of a kubelet whose unit cannot be started at all, or nil.
func UnitFailure(unit host.Unit) *Failure {
	switch {
	case unit.Masked:
		return &Failure{Component: kubelet.Unit, Advice: "Its unit is masked. Run `systemctl unmask kubelet`."}
	case unit.Missing:
		return &Failure{Component: kubelet.Unit, Advice: "There is no kubelet.service. Run `kubeinit node prepare`, or install the kubelet package, which brings the unit."}
	}
	return nil
}

// verdict says whether a crash will happen again.
type verdict int

const (
	unexplained verdict = iota
	passing
	permanent
)

// causes are tried in order against a log's error lines. In advice, SETTINGS stands for the
// place in the configuration that holds the component's flags.
var causes = []struct {
	pattern *regexp.Regexp
	verdict verdict
	advice  string
}{
	{regexp.MustCompile(`unknown (shorthand )?flag|flag provided but not defined|invalid (argument|value|boolean value) "|unrecognized feature gate`), permanent,
		"Correct or remove that flag in SETTINGS."},
	{regexp.MustCompile(`bind: cannot assign requested address`), permanent,
		"That address is not on this host. Give one that is with --apiserver-advertise-address, or on a finished node run `kubeinit node readdress`."},
	{regexp.MustCompile(`running with swap on is not supported`), permanent,
		"Turn swap off with `swapoff -a`, or set failSwapOn: false in the KubeletConfiguration."},
	{regexp.MustCompile(`failed to (load|validate) kubelet config|invalid configuration`), permanent,
		"Correct the KubeletConfiguration, or SETTINGS."},
	{regexp.MustCompile(`unable to load client CA file`), permanent,
		"The cluster keeps its CA at that path, so give it as caCertPath in the JoinConfiguration."},
	// A predecessor may still hold the port, or etcd's database.
	{regexp.MustCompile(`address already in use`), unexplained,
		"`ss -ltnp` shows what holds that port. If it is an earlier copy of this component, look for a changed host name or a second manifest; " +
			"otherwise stop it, or give the component another port."},
	{regexp.MustCompile(`no space left on device`), unexplained,
		"A disk is full. `df -h` shows which. Free some space, and the component starts again by itself."},
	{regexp.MustCompile(`database space exceeded`), passing,
		"etcd has reached its quota. `kubeinit doctor` on a control plane says how to free space."},
	{regexp.MustCompile(`validate CRI.*(not initialized yet|no such file or directory|connection refused)`), passing,
		"The container runtime does not answer. Start it, as with `systemctl start containerd`."},
	{regexp.MustCompile(`cannot fetch cluster info from peer urls`), passing,
		"It cannot reach the other etcd members. Open their peer port, 2380."},
	{regexp.MustCompile(`connection refused|context deadline exceeded|i/o timeout|leader ?election lost|context canceled|timed out|etcdserver:|Unavailable|[Ff]orbidden`), passing,
		"It cannot reach something that it depends on."},
	{regexp.MustCompile(`no such file or directory`), unexplained,
		"Create that file, or correct its path in SETTINGS."},
}

var (
	errorLine = regexp.MustCompile(`^(Error: |error: |panic: |[EF]\d{4} |flag provided but not defined|invalid (boolean )?value |\[FATAL\]|plugin/)|"level":"(fatal|panic|error)"|"failed to verify flags"`)
	logPrefix = regexp.MustCompile(`^[EFIW]\d{4} [\d:.]+ +\d+ \S+\] |"(ts|caller|stacktrace)":"[^"]*",?`)
)

func tidy(line string) string {
	// The cause of a wrapped error is at its end.
	const head, tail = 150, 450
	line = logPrefix.ReplaceAllString(line, "")
	// A secret that is cut in two would no longer be recognized.
	if line = event.Redact(line); len(line) > head+tail {
		line = strings.ToValidUTF8(line[:head]+" ... "+line[len(line)-tail:], "")
	}
	return line
}

// explain finds, in the log of a component that has exited, the lines that say why.
func explain(component string, log []string) (*Failure, verdict) {
	const decisive = 3
	lines := slices.DeleteFunc(slices.Clone(log), func(line string) bool { return !errorLine.MatchString(line) })
	if len(lines) == 0 {
		lines = slices.Clone(log)
	}
	lines = lines[max(len(lines)-decisive, 0):]
	for i := range lines {
		lines[i] = tidy(lines[i])
	}
	lines = slices.Compact(lines)
	withSettings := strings.NewReplacer("SETTINGS", settingsOf(component))
	// The last error in a component's log is the one that ended it.
	for _, line := range slices.Backward(lines) {
		for _, cause := range causes {
			if cause.pattern.MatchString(line) {
				return &Failure{
					Component: component, Log: []string{line}, Advice: withSettings.Replace(cause.advice),
					Permanent: cause.verdict == permanent, recoverable: cause.verdict == passing,
				}, cause.verdict
			}
		}
	}
	return &Failure{Component: component, Log: lines, Advice: withSettings.Replace("Check SETTINGS. The whole log is in " + logOf(component) + ".")}, unexplained
}

func explainContainer(component string, container host.Container) (*Failure, verdict) {
	log := container.Log
	if len(log) == 0 {
		log = []string{cmp.Or(container.Message, fmt.Sprintf("exit code %d", container.ExitCode))}
	}
	failure, verdict := explain(component, log)
	// A component that was told to stop, or was killed, has not failed by itself.
	if code := container.ExitCode; verdict == unexplained && (code == 0 || code == 137 || code == 143) {
		verdict = passing
	}
	// Several components exit with an error code when they are told to stop, and a reboot gives all the code 255.
	const startup = 5 * time.Second
	wasStopped := container.ExitCode == 255 || container.Finished.Sub(container.Created) > startup
	failure.recoverable = verdict == passing || verdict == unexplained && wasStopped
	return failure, verdict
}

func settingsOf(component string) string {
	return cmp.Or(map[string]string{
		kubeinit.APIServer:         "apiServer.extraArgs",
		kubeinit.ControllerManager: "controllerManager.extraArgs",
		kubeinit.Scheduler:         "scheduler.extraArgs",
		kubeinit.Etcd:              "etcd.local.extraArgs",
		kubelet.Unit:               "nodeRegistration.kubeletExtraArgs",
		"kube-proxy":               "the KubeProxyConfiguration, which `kubeinit apply --config FILE` changes",
	}[component], "its configuration")
}

func logOf(component string) string {
	if component == kubelet.Unit {
		return "`journalctl -u kubelet`"
	}
	return "/var/log/pods/kube-system_" + component + "-*"
}

// missingMount returns the advice for a file that the log complains of and the pod does not mount, or "".
func missingMount(pod *corev1.Pod, log []string) string {
	for _, file := range podmanifest.UnmountedFiles(pod) {
		if slices.ContainsFunc(log, func(line string) bool { return strings.Contains(line, file.Value) }) {
			return podmanifest.MountAdvice(pod.Name, file)
		}
	}
	return ""
}
