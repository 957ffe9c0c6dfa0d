package cmd

import (
	"strings"
	"testing"

	"github.com/kubeinit/kubeinit/app/apis/kubeinit"
	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/internal/fake"
)

// failPull has the registry refuse one image.
func (h *simulatedHost) failPull(name string) {
	h.fault = func(part string, op fake.Op, subject string) error {
		if part == "runtime" && op == fake.Write && strings.Contains(subject, "/"+name+":") {
			return errInjected
		}
		return nil
	}
}

func TestInitWritesNothingWithoutTheAPIServersImage(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		before := h.exact()
		h.failPull("kube-apiserver")
		h.refuse(simulatedInit, "init", "[ERROR ImagePull]")
		expect.Equal(t, h.exact(), before)
	})
}

func TestTheControlPlaneStartsBeforeTheAddonsImagesHaveArrived(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		started := make(chan struct{})
		h.fault = func(_ string, op fake.Op, subject string) error {
			switch {
			case op == fake.Write && subject == "cluster-info":
				select {
				case <-started:
				default:
					close(started)
				}
			case op == fake.Write && strings.Contains(subject, "/coredns:"):
				<-started
				return errInjected
			}
			return nil
		}
		h.refuse(simulatedInit, "init", "[ERROR ImagePull]", "coredns", "It resumes here")
		expect.Equal(t, h.Exists(kubeinit.ManifestPath(kubeinit.APIServer)), true)
		h.fault = nil
		expect.Contains(t, h.run(simulatedInit, "init").stderr, "create Deployment kube-system/coredns")
	})
}

func TestImagePullSerialPullsEverythingFirst(t *testing.T) {
	onSimulatedHost(t, freshHost, func(t *testing.T, h *simulatedHost) {
		before := h.exact()
		h.failPull("coredns")
		h.refuse(strings.Replace(simulatedInit, "---", "nodeRegistration: {imagePullSerial: true}\n---", 1), "init", "[ERROR ImagePull]")
		expect.Equal(t, h.exact(), before)
	})
}
