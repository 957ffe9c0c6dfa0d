# One host that is both the control plane and the worker. On that host, as root:
#   curl -fLO https://github.com/flannel-io/flannel/releases/download/v0.28.4/kube-flannel.yml
#   kubeinit node prepare --config one-node.yaml
#   kubeinit init --config one-node.yaml
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
nodeRegistration:
  taints: [] # Without the control plane's taint, your pods can run here.
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
networking:
  podSubnet: 10.244.0.0/16
---
apiVersion: config.kubeinit/v1
kind: Settings
addons: [kube-flannel.yml]
certificateRenewal: {}
