package release_test

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/kubeinit/kubeinit/app/internal/expect"
	"github.com/kubeinit/kubeinit/app/util/release"
)

func parse(t *testing.T, text string) release.Kubernetes {
	t.Helper()
	k, err := release.Parse(text)
	expect.NoError(t, err)
	return k
}

func TestImages(t *testing.T) {
	for version, want := range map[string]string{
		"1.31.0": "3.5.15-0 v1.11.1 3.10", "1.31.13": "3.5.15-0 v1.11.3 3.10", "1.31.14": "3.5.24-0 v1.11.3 3.10",
		"1.32.9": "3.5.16-0 v1.11.3 3.10", "1.32.10": "3.5.24-0 v1.11.3 3.10",
		"1.33.5": "3.5.21-0 v1.12.0 3.10", "1.33.6": "3.5.24-0 v1.12.0 3.10",
		"1.34.1": "3.6.4-0 v1.12.1 3.10.1", "1.34.2": "3.6.5-0 v1.12.1 3.10.1",
		"1.35.7": "3.6.6-0 v1.13.1 3.10.1", "1.36.0": "3.6.8-0 v1.14.2 3.10.2",
		"1.37.0-rc.0": "3.7.0-0 v1.14.6 3.10.2", "1.40.1": "3.7.0-0 v1.14.6 3.10.2",
	} {
		k := parse(t, version)
		expect.Equal(t, version+" "+k.EtcdTag()+" "+k.CoreDNSTag()+" "+k.PauseTag(), version+" "+want)
	}
}

func TestParse(t *testing.T) {
	expect.Equal(t, parse(t, "1.34.3+vendor.1").ImageTag(), "v1.34.3_vendor.1")
	for _, text := range []string{"", "1.34", "v2.0.0", "stable", "v1.34.3; reboot"} {
		_, err := release.Parse(text)
		expect.Error(t, err, "is not a Kubernetes version")
	}
}

func TestKubeletClientLeavesTheAdminGroupInPatchReleases(t *testing.T) {
	for version, want := range map[string]bool{
		"1.32.13": true, "1.33.11": true, "1.33.12": false, "1.34.7": true, "1.34.8": false,
		"1.35.4": true, "1.35.5": false, "1.36.0": true, "1.36.1": false, "1.37.0": false,
	} {
		if parse(t, version).KubeletClientIsAdmin() != want {
			t.Errorf("%s: want %t", version, want)
		}
	}
}

func TestEtcdFlagsFollowEtcdsOwnVersion(t *testing.T) {
	expect.Equal(t, parse(t, "1.34.3").EtcdHasFeatureGates("3.5.24-0"), false)
	expect.Equal(t, parse(t, "1.31.4").EtcdHasFeatureGates("v3.6.0"), true)
	expect.Equal(t, parse(t, "1.31.4").EtcdHasFeatureGates("custom"), false)
	expect.Equal(t, parse(t, "1.37.0").EtcdHasFeatureGates("custom"), true)
}

func TestGates(t *testing.T) {
	// One letter for each minor from 1.31 to 1.38: off, on, locked, gone or not there yet.
	for name, want := range map[string]string{
		release.EtcdLearnerMode: "+Lgggggg", release.WaitForAllControlPlaneComponents: "--+Lgggg", release.ControlPlaneKubeletLocalMode: "--++Lggg",
		release.NodeLocalCRISocket: "g--++Lgg", release.PublicKeysECDSA: "------gg", release.RootlessControlPlane: "--------",
	} {
		var got string
		for minor := 31; minor <= 38; minor++ {
			switch gate, _ := parse(t, fmt.Sprintf("1.%d.0", minor)).Gate(name); {
			case gate.Absent:
				got += "g"
			case gate.Locked:
				got += "L"
			case gate.Default:
				got += "+"
			default:
				got += "-"
			}
		}
		expect.Equal(t, name+" "+got, name+" "+want)
	}
}

func TestResolveLabel(t *testing.T) {
	mux := http.NewServeMux()
	mux.HandleFunc("/stable-1.34.txt", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "v1.34.9") })
	mux.HandleFunc("/stable.txt", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "<html>Sign in</html>") })
	server := httptest.NewServer(mux)
	defer server.Close()
	k, err := release.ResolveLabel(t.Context(), server.URL, "stable-1.34")
	expect.NoError(t, err)
	expect.Equal(t, k.String(), "v1.34.9")
	_, err = release.ResolveLabel(t.Context(), server.URL, "stable")
	expect.Error(t, err, "is not a Kubernetes version")
	_, err = release.ResolveLabel(t.Context(), server.URL, "latest")
	expect.Error(t, err, "404")
}
