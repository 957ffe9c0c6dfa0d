# Hosts with no network beyond their own. See ../tasks/air-gap.md.
#   curl -fLO https://github.com/flannel-io/flannel/releases/download/v0.28.4/kube-flannel.yml
#   kubeinit bundle create bundle.tar --config air-gapped.yaml # outside
#   kubeinit cluster apply --config air-gapped.yaml --bundle bundle.tar --accept-new-host-keys # inside
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3 # Give an exact version. A label such as stable-1.34 needs the network.
networking:
  podSubnet: 10.244.0.0/16
---
apiVersion: config.kubeinit/v1
kind: Settings
addons: [kube-flannel.yml]
certificateRenewal: {}
prepare:
  extraImages: [] # Your workloads' images, such as docker.io/library/nginx:1.29.
---
apiVersion: config.kubeinit/v1
kind: Hosts
ssh: {user: ops}
hosts:
- {address: 192.0.2.11, role: control-plane}
- {address: 192.0.2.14, role: worker}
