package host

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"
	criapi "k8s.io/cri-api/pkg/apis/runtime/v1"

	"github.com/kubeinit/kubeinit/app/util/await"
)

const (
	criTimeout    = 2 * time.Minute
	startTimeout  = 30 * time.Second
	importTimeout = 20 * time.Second
	logTailSize   = 64 << 10
)

// runtimes keeps one connection for each socket, for the life of the process.
type runtimes struct {
	mu       sync.Mutex
	bySocket map[string]*cri
}

func newRuntimes() *runtimes { return &runtimes{bySocket: map[string]*cri{}} }

func (r *runtimes) at(socket string) Runtime {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.bySocket[socket] == nil {
		c := &cri{socket: socket}
		c.connect = sync.OnceValues(func() (*grpc.ClientConn, error) {
			return grpc.NewClient(socket,
				grpc.WithTransportCredentials(insecure.NewCredentials()),
				grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(16<<20)),
				grpc.WithConnectParams(grpc.ConnectParams{
					Backoff:           backoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, MaxDelay: time.Second},
					MinConnectTimeout: 5 * time.Second,
				}))
		})
		r.bySocket[socket] = c
	}
	return r.bySocket[socket]
}

// cri is a container runtime reached over the Container Runtime Interface.
type cri struct {
	socket  string
	connect func() (*grpc.ClientConn, error)
}

// Invoke makes cri the connection of the generated clients, so that every call gets a deadline and a plain error.
func (c *cri) Invoke(ctx context.Context, method string, request, reply any, options ...grpc.CallOption) error {
	connection, err := c.connect()
	if err != nil {
		return fmt.Errorf("CRI socket %s: %w", c.socket, err)
	}
	if method != criapi.ImageService_PullImage_FullMethodName {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, criTimeout)
		defer cancel()
	}
	err = connection.Invoke(ctx, method, request, reply, options...)
	switch status.Code(err) {
	case codes.OK:
		return nil
	case codes.Unavailable:
		return fmt.Errorf("the container runtime does not answer at %s", c.socket)
	case codes.Unimplemented:
		return noCRIError{c.socket}
	}
	return criError{err}
}

// NewStream completes grpc.ClientConnInterface.
func (c *cri) NewStream(ctx context.Context, desc *grpc.StreamDesc, method string, options ...grpc.CallOption) (grpc.ClientStream, error) {
	connection, err := c.connect()
	if err != nil {
		return nil, err
	}
	return connection.NewStream(ctx, desc, method, options...)
}

// noCRIError matches errors.ErrUnsupported: waiting does not help.
type noCRIError struct{ socket string }

func (e noCRIError) Error() string {
	return fmt.Sprintf("the process at %s does not serve the CRI; in containerd's config.toml, take cri out of disabled_plugins", e.socket)
}

func (noCRIError) Unwrap() error { return errors.ErrUnsupported }

type criError struct{ error }

func (e criError) Error() string { return status.Convert(e.error).Message() }
func (e criError) Unwrap() error { return e.error }

func (c *cri) Info(ctx context.Context) (RuntimeInfo, error) {
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	client := criapi.NewRuntimeServiceClient(c)
	version, err := client.Version(ctx, &criapi.VersionRequest{})
	if err != nil {
		return RuntimeInfo{}, err
	}
	reply, err := client.Status(ctx, &criapi.StatusRequest{})
	if err != nil {
		return RuntimeInfo{}, err
	}
	info := RuntimeInfo{Name: version.RuntimeName, Version: version.RuntimeVersion}
	for _, condition := range reply.GetStatus().GetConditions() {
		if condition.Type == criapi.RuntimeReady && !condition.Status {
			return info, fmt.Errorf("%s is not ready: %s", info.Name, condition.Message)
		}
		if condition.Type == criapi.NetworkReady {
			info.NetworkReady = condition.Status
		}
	}
	return info, nil
}

func (c *cri) HasImage(ctx context.Context, image string) (bool, error) {
	reply, err := criapi.NewImageServiceClient(c).ImageStatus(ctx, &criapi.ImageStatusRequest{Image: &criapi.ImageSpec{Image: image}})
	return reply.GetImage() != nil, err
}

func (c *cri) PullImage(ctx context.Context, image string) error {
	_, err := criapi.NewImageServiceClient(c).PullImage(ctx, &criapi.PullImageRequest{Image: &criapi.ImageSpec{Image: image}})
	return err
}

// ImportImages returns once the CRI has the new images. It learns of them from events, a moment after ctr has exited.
func (c *cri) ImportImages(ctx context.Context, archive string) error {
	before, err := c.ctr(ctx, "images", "list", "--quiet")
	if err != nil {
		return err
	}
	if _, err := c.ctr(ctx, "images", "import", archive); err != nil {
		return err
	}
	after, err := c.ctr(ctx, "images", "list", "--quiet")
	if err != nil {
		return err
	}
	known := strings.Fields(before)
	added := slices.DeleteFunc(strings.Fields(after), func(image string) bool { return slices.Contains(known, image) })
	// An image that the CRI never accepts, such as one for another architecture, is reported by whatever needs it.
	_ = await.Until(ctx, "the runtime to list the imported images", importTimeout, func(ctx context.Context) error {
		for _, image := range added {
			if present, err := c.HasImage(ctx, image); !present {
				return cmp.Or(err, fmt.Errorf("it lacks %s", image))
			}
		}
		return nil
	})
	return context.Cause(ctx)
}

func (c *cri) Pods(ctx context.Context) ([]Pod, error) {
	reply, err := criapi.NewRuntimeServiceClient(c).ListPodSandbox(ctx, &criapi.ListPodSandboxRequest{})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(reply.Items, func(a, b *criapi.PodSandbox) int { return cmp.Compare(b.CreatedAt, a.CreatedAt) })
	pods := make([]Pod, len(reply.Items))
	for i, s := range reply.Items {
		pods[i] = Pod{
			ID: s.Id, Name: s.GetMetadata().GetName(), Namespace: s.GetMetadata().GetNamespace(),
			Labels: s.Labels, Annotations: s.Annotations, Running: s.State == criapi.PodSandboxState_SANDBOX_READY,
		}
	}
	return pods, nil
}

func (c *cri) Containers(ctx context.Context, podID string) ([]Container, error) {
	client := criapi.NewRuntimeServiceClient(c)
	reply, err := client.ListContainers(ctx, &criapi.ListContainersRequest{Filter: &criapi.ContainerFilter{PodSandboxId: podID}})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(reply.Containers, func(a, b *criapi.Container) int { return cmp.Compare(b.CreatedAt, a.CreatedAt) })
	var containers []Container
	for _, listed := range reply.Containers {
		container := Container{
			ID: listed.Id, Name: listed.GetMetadata().GetName(), Created: time.Unix(0, listed.CreatedAt),
			Running: listed.State == criapi.ContainerState_CONTAINER_RUNNING,
		}
		if listed.State == criapi.ContainerState_CONTAINER_EXITED {
			reply, err := client.ContainerStatus(ctx, &criapi.ContainerStatusRequest{ContainerId: listed.Id})
			if status.Code(err) == codes.NotFound {
				continue
			}
			if err != nil {
				return nil, err
			}
			s := reply.GetStatus()
			container.Finished, container.ExitCode = time.Unix(0, s.GetFinishedAt()), int(s.GetExitCode())
			container.Message, container.Log = s.GetMessage(), logTail(s.GetLogPath())
		}
		containers = append(containers, container)
	}
	return containers, nil
}

func (c *cri) PodAddress(ctx context.Context, podID string) (string, error) {
	reply, err := criapi.NewRuntimeServiceClient(c).PodSandboxStatus(ctx, &criapi.PodSandboxStatusRequest{PodSandboxId: podID})
	// CRI-O gives a pod on the host's network the host's address.
	if reply.GetStatus().GetLinux().GetNamespaces().GetOptions().GetNetwork() == criapi.NamespaceMode_NODE {
		return "", err
	}
	return reply.GetStatus().GetNetwork().GetIp(), err
}

func (c *cri) StopContainer(ctx context.Context, id string, grace time.Duration) error {
	_, err := criapi.NewRuntimeServiceClient(c).StopContainer(ctx, &criapi.StopContainerRequest{ContainerId: id, Timeout: int64(grace / time.Second)})
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

// RemovePod retries while a container is starting, during which containerd refuses. Stopping the kubelet does not cancel such a start.
func (c *cri) RemovePod(ctx context.Context, podID string) error {
	return await.Until(ctx, "a container to finish starting", startTimeout, func(context.Context) error {
		err := c.removePod(ctx, podID)
		if err != nil && strings.Contains(err.Error(), "starting state") {
			return err
		}
		return await.Stop(err)
	})
}

func (c *cri) removePod(ctx context.Context, podID string) error {
	client := criapi.NewRuntimeServiceClient(c)
	// containerd kills a sandbox's containers at once, and CRI-O gives them the call's whole deadline. Stopping the sandbox reports any failure.
	listed, _ := client.ListContainers(ctx, &criapi.ListContainersRequest{Filter: &criapi.ContainerFilter{PodSandboxId: podID}})
	for _, container := range listed.GetContainers() {
		if container.State == criapi.ContainerState_CONTAINER_RUNNING {
			_ = c.StopContainer(ctx, container.Id, 0)
		}
	}
	_, err := client.StopPodSandbox(ctx, &criapi.StopPodSandboxRequest{PodSandboxId: podID})
	if err == nil {
		_, err = client.RemovePodSandbox(ctx, &criapi.RemovePodSandboxRequest{PodSandboxId: podID})
	}
	if status.Code(err) == codes.NotFound {
		return nil
	}
	return err
}

// logTail returns the end of a container's log without the CRI's prefix of time, stream and tag.
func logTail(path string) []string {
	file, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer func() { _ = file.Close() }()
	_, seekErr := file.Seek(-logTailSize, io.SeekEnd)
	data, _ := io.ReadAll(file)
	text := string(data)
	if seekErr == nil {
		_, text, _ = strings.Cut(text, "\n")
	}
	var lines []string
	for line := range strings.Lines(text) {
		// cri-dockerd links to Docker's own log, which is JSON.
		var entry struct{ Log string }
		if fields := strings.SplitN(line, " ", 4); json.Unmarshal([]byte(line), &entry) != nil && len(fields) == 4 {
			entry.Log = fields[3]
		}
		if message := strings.TrimRight(entry.Log, "\n"); message != "" {
			lines = append(lines, message)
		}
	}
	return lines
}
