package host

import (
	"context"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"google.golang.org/grpc"
	criapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/kubeinit/kubeinit/app/internal/expect"
)

func TestLogTail(t *testing.T) {
	const prefix = "2030-01-01T00:00:00.000000000Z stderr F "
	path := filepath.Join(t.TempDir(), "0.log")
	for _, before := range []string{"", prefix + strings.Repeat("a long line ", logTailSize/4) + "\n"} {
		expect.NoError(t, os.WriteFile(path, []byte(before+prefix+"\n"+prefix+"Error: unknown flag\n"), 0o600))
		expect.Equal(t, logTail(path), []string{"Error: unknown flag"})
	}
}

func TestASilentRuntimeIsNamed(t *testing.T) {
	socket := "unix://" + filepath.Join(t.TempDir(), "absent.sock")
	_, err := newRuntimes().at(socket).Info(t.Context())
	expect.Error(t, err, "does not answer at "+socket)
}

func TestLogTailOfDocker(t *testing.T) {
	path := filepath.Join(t.TempDir(), "0.log")
	expect.NoError(t, os.WriteFile(path, []byte(`{"log":"Error: unknown flag: --a b\n","stream":"stderr","time":"2030-01-01T00:00:00Z"}`+"\n"), 0o600))
	expect.Equal(t, logTail(path), []string{"Error: unknown flag: --a b"})
}

// patientRuntime is CRI-O with a container that ignores SIGTERM, in a pod on the host's network.
type patientRuntime struct {
	criapi.UnimplementedRuntimeServiceServer
	stopped, removed atomic.Bool
}

func (*patientRuntime) ListContainers(context.Context, *criapi.ListContainersRequest) (*criapi.ListContainersResponse, error) {
	return &criapi.ListContainersResponse{Containers: []*criapi.Container{{Id: "web", State: criapi.ContainerState_CONTAINER_RUNNING}}}, nil
}

func (r *patientRuntime) StopContainer(_ context.Context, request *criapi.StopContainerRequest) (*criapi.StopContainerResponse, error) {
	r.stopped.Store(request.ContainerId == "web" && request.Timeout == 0)
	return &criapi.StopContainerResponse{}, nil
}

func (r *patientRuntime) StopPodSandbox(context.Context, *criapi.StopPodSandboxRequest) (*criapi.StopPodSandboxResponse, error) {
	if !r.stopped.Load() {
		return nil, context.DeadlineExceeded
	}
	return &criapi.StopPodSandboxResponse{}, nil
}

func (r *patientRuntime) RemovePodSandbox(context.Context, *criapi.RemovePodSandboxRequest) (*criapi.RemovePodSandboxResponse, error) {
	r.removed.Store(true)
	return &criapi.RemovePodSandboxResponse{}, nil
}

func (*patientRuntime) PodSandboxStatus(context.Context, *criapi.PodSandboxStatusRequest) (*criapi.PodSandboxStatusResponse, error) {
	return &criapi.PodSandboxStatusResponse{Status: &criapi.PodSandboxStatus{
		Network: &criapi.PodSandboxNetworkStatus{Ip: "192.0.2.11"},
		Linux:   &criapi.LinuxPodSandboxStatus{Namespaces: &criapi.Namespace{Options: &criapi.NamespaceOption{Network: criapi.NamespaceMode_NODE}}},
	}}, nil
}

func TestCRIO(t *testing.T) {
	socket := filepath.Join(t.TempDir(), "s")
	listener, err := new(net.ListenConfig).Listen(t.Context(), "unix", socket)
	expect.NoError(t, err)
	server, crio := grpc.NewServer(), &patientRuntime{}
	criapi.RegisterRuntimeServiceServer(server, crio)
	go func() { _ = server.Serve(listener) }()
	defer server.Stop()
	runtime := newRuntimes().at("unix://" + socket)
	address, err := runtime.PodAddress(t.Context(), "pod")
	expect.NoError(t, err)
	expect.Equal(t, address, "")
	expect.NoError(t, runtime.RemovePod(t.Context(), "pod"))
	expect.Equal(t, crio.removed.Load(), true)
}
