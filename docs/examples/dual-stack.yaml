# Nodes, pods and Services with both IPv4 and IPv6 addresses. On the workstation:
#   kubeinit cluster apply --config dual-stack.yaml --accept-new-host-keys
# Then install a pod network that is configured for both pod ranges, or list it under addons.
# For Flannel, add "EnableIPv6": true and "IPv6Network": "fd00:10:244::/56" to net-conf.json in its manifest.
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
networking:
  podSubnet: 10.244.0.0/16,fd00:10:244::/56
  serviceSubnet: 10.96.0.0/16,fd00:10:96::/112 # The first range decides the family of the API's address.
---
apiVersion: config.kubeinit/v1
kind: Settings
addons: []
certificateRenewal: {}
# With prepare, kubeinit turns on IPv6 forwarding on every host. A host then ignores router
# advertisements, so give it a static IPv6 address and default route.
prepare: {}
---
apiVersion: config.kubeinit/v1
kind: Hosts
ssh: {user: ops}
hosts:
- {address: 192.0.2.11, role: control-plane, nodeAddress: "192.0.2.11,2001:db8::11"}
- {address: 192.0.2.14, role: worker, nodeAddress: "192.0.2.14,2001:db8::14"}
