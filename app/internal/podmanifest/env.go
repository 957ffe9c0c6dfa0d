package podmanifest

import (
	"slices"
	"strings"

	corev1 "k8s.io/api/core/v1"
)

// ProxyEnv returns the proxy settings in an environment, which the components inherit, followed
// by the user's variables, which replace them.
func ProxyEnv(environ []string, extra []corev1.EnvVar) []corev1.EnvVar {
	var env []corev1.EnvVar
	for _, entry := range slices.Sorted(slices.Values(environ)) {
		name, value, _ := strings.Cut(entry, "=")
		replaced := slices.ContainsFunc(extra, func(e corev1.EnvVar) bool { return e.Name == name })
		if value != "" && strings.HasSuffix(strings.ToLower(name), "_proxy") && !replaced {
			env = append(env, corev1.EnvVar{Name: name, Value: value})
		}
	}
	return append(env, extra...)
}
