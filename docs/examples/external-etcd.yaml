# Two control planes on an etcd that you run yourself. See ../tasks/external-etcd.md.
#   curl -fLO https://github.com/flannel-io/flannel/releases/download/v0.28.4/kube-flannel.yml
#   kubeinit cluster apply --config external-etcd.yaml --accept-new-host-keys
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
networking:
  podSubnet: 10.244.0.0/16
etcd:
  external:
    endpoints: [https://192.0.2.21:2379, https://192.0.2.22:2379, https://192.0.2.23:2379]
    # These paths are on the control planes.
    caFile: /etc/kubernetes/pki/etcd/ca.crt
    certFile: /etc/kubernetes/pki/apiserver-etcd-client.crt
    keyFile: /etc/kubernetes/pki/apiserver-etcd-client.key
---
apiVersion: config.kubeinit/v1
kind: Settings
virtualIP: 192.0.2.100
addons: [kube-flannel.yml]
certificateRenewal: {}
---
apiVersion: config.kubeinit/v1
kind: Hosts
ssh: {user: ops}
hosts: # The control planes hold no etcd members, so two are enough to survive the loss of one.
- {address: 192.0.2.11, role: control-plane}
- {address: 192.0.2.12, role: control-plane}
- {address: 192.0.2.14, role: worker}
