package release

import (
	"cmp"
	"runtime"
	"runtime/debug"
	"strconv"

	utilversion "k8s.io/apimachinery/pkg/util/version"
	apiversion "k8s.io/apimachinery/pkg/version"
)

// Set by the linker.
var version, commit string

// Build describes this build of kubeinit.
func Build() apiversion.Info {
	info := apiversion.Info{
		GitCommit: commit,
		GoVersion: runtime.Version(),
		Compiler:  runtime.Compiler,
		Platform:  runtime.GOOS + "/" + runtime.GOARCH,
	}
	var module string
	if build, ok := debug.ReadBuildInfo(); ok && build.Main.Version != "(devel)" {
		module = build.Main.Version
	}
	info.GitVersion = cmp.Or(version, module, "v0.0.0-dev")
	if v, err := utilversion.ParseSemantic(info.GitVersion); err == nil {
		info.Major, info.Minor = strconv.Itoa(int(v.Major())), strconv.Itoa(int(v.Minor()))
	}
	return info
}
