package fake

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/kubeinit/kubeinit/app/util/host"
)

// Runtime is a host.Runtime. The zero value is up, and has no image and no pod.
type Runtime struct {
	// Fail is called with Write and the image for a pull, with Remove and the ID of a pod or container, and with Read and no subject.
	Fail Fault
	// Driver and ReportsDriver are what CgroupDriver returns.
	Driver        string
	ReportsDriver bool
	// Sandbox is what SandboxImage returns, and Addresses what PodAddress does, by ID.
	Sandbox   string
	Addresses map[string]string

	mu         sync.Mutex
	images     []string
	pods       []host.Pod
	containers map[string][]host.Container
}

// AddImages makes images present.
func (r *Runtime) AddImages(images ...string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.images = append(r.images, images...)
}

// SetPod makes a sandbox the newest, in place of any with its ID. Containers come newest first.
func (r *Runtime) SetPod(pod host.Pod, containers ...host.Container) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.containers == nil {
		r.containers = map[string][]host.Container{}
	}
	r.pods = slices.Insert(slices.DeleteFunc(r.pods, func(p host.Pod) bool { return p.ID == pod.ID }), 0, pod)
	r.containers[pod.ID] = containers
}

// StaticPod returns the sandbox that a kubelet makes for a manifest with these annotations.
func StaticPod(component string, annotations map[string]string) host.Pod {
	pod := host.Pod{
		ID: component, Name: component + "-" + NodeName, Namespace: "kube-system", Running: true,
		Labels: map[string]string{"component": component}, Annotations: map[string]string{"kubernetes.io/config.source": "file"},
	}
	for key, value := range annotations {
		pod.Annotations[key] = value
	}
	return pod
}

// Info implements host.Runtime.
func (r *Runtime) Info(context.Context) (host.RuntimeInfo, error) {
	return host.RuntimeInfo{Name: "fake", Version: "2.0.0"}, r.Fail.check(Read, "")
}

// CgroupDriver implements host.CgroupDriverReader.
func (r *Runtime) CgroupDriver(context.Context) (string, bool) { return r.Driver, r.ReportsDriver }

// SandboxImage implements host.SandboxImageReader.
func (r *Runtime) SandboxImage(context.Context) string { return r.Sandbox }

// HasImage implements host.Runtime.
func (r *Runtime) HasImage(_ context.Context, image string) (bool, error) {
	if err := r.Fail.check(Read, ""); err != nil {
		return false, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Contains(r.images, image), nil
}

// PullImage implements host.Runtime.
func (r *Runtime) PullImage(_ context.Context, image string) error {
	if err := r.Fail.check(Write, image); err != nil {
		return err
	}
	r.AddImages(image)
	return nil
}

// ImportImages implements host.Runtime. The archive's path stands for its one image.
func (r *Runtime) ImportImages(ctx context.Context, archive string) error {
	return r.PullImage(ctx, archive)
}

// Pods implements host.Runtime.
func (r *Runtime) Pods(context.Context) ([]host.Pod, error) {
	if err := r.Fail.check(Read, ""); err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.pods), nil
}

// Containers implements host.Runtime.
func (r *Runtime) Containers(_ context.Context, podID string) ([]host.Container, error) {
	if err := r.Fail.check(Read, ""); err != nil {
		return nil, err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.containers[podID]), nil
}

// PodAddress implements host.Runtime.
func (r *Runtime) PodAddress(_ context.Context, podID string) (string, error) {
	return r.Addresses[podID], r.Fail.check(Read, "")
}

// StopContainer implements host.Runtime.
func (r *Runtime) StopContainer(_ context.Context, id string, _ time.Duration) error {
	if err := r.Fail.check(Remove, id); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, containers := range r.containers {
		if i := slices.IndexFunc(containers, func(c host.Container) bool { return c.ID == id }); i >= 0 {
			containers[i].Running, containers[i].Finished = false, time.Now()
		}
	}
	return nil
}

// RemovePod implements host.Runtime.
func (r *Runtime) RemovePod(_ context.Context, podID string) error {
	if err := r.Fail.check(Remove, podID); err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.pods = slices.DeleteFunc(r.pods, func(p host.Pod) bool { return p.ID == podID })
	delete(r.containers, podID)
	return nil
}
