// Package readyz asks an API server whether it is ready, without credentials.
package readyz

import (
	"context"
	"errors"
	"net/http"

	"github.com/kubeinit/kubeinit/app/util/host"
)

// Answer is what came back from an endpoint.
type Answer struct {
	// Err is nil if the server is ready.
	Err error
	// code is the HTTP status of a server that is not ready, or 0 if none answered.
	code int
}

// Probe asks the API server at a host:port once.
func Probe(ctx context.Context, h *host.Host, endpoint string) Answer {
	answer := Answer{Err: h.Machine.Probe(ctx, "https://"+endpoint+"/readyz")}
	if status, ok := errors.AsType[*host.StatusError](answer.Err); ok {
		answer.code = status.Code
	}
	return answer
}

// Unreachable reports whether no server answered at all.
func (a Answer) Unreachable() bool { return a.Err != nil && a.code == 0 }

// Denied reports whether the server accepts no anonymous request, which says nothing about its health.
func (a Answer) Denied() bool {
	return a.code == http.StatusUnauthorized || a.code == http.StatusForbidden
}

// Failing reports whether the server says that it is not ready.
func (a Answer) Failing() bool { return a.code >= http.StatusInternalServerError }
