# Three control planes behind a virtual IP, hardened, with daily backups. On the workstation:
#   curl -fLO https://github.com/flannel-io/flannel/releases/download/v0.28.4/kube-flannel.yml
#   kubeinit cluster apply --config production.yaml --accept-new-host-keys
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: v1.34.3
clusterName: production
networking:
  podSubnet: 10.244.0.0/16
  serviceSubnet: 10.96.0.0/16
apiServer:
  certSANs: [api.example.com] # More names by which clients reach the API.
---
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
systemReserved: {cpu: 100m, memory: 256Mi} # Pods cannot take this from the host.
---
apiVersion: config.kubeinit/v1
kind: Settings
profile: cis # This includes an audit log, encrypted Secrets and verified kubelets.
virtualIP: 192.0.2.100 # An unused address in the control planes' subnet.
addons: [kube-flannel.yml]
certificateRenewal: {ifExpiring: 30d}
backup:
  directory: /var/backups/kubernetes # Copy this directory off the hosts.
  calendar: daily
  keep: 7
  # Create a key with `age-keygen -o backup-key.txt`, and uncomment this line with the public key that it prints.
  # Until you do, the backups are not encrypted.
  # recipients: [PUBLIC_KEY]
---
apiVersion: config.kubeinit/v1
kind: Hosts
ssh:
  user: ops
  # proxyJump: ops@bastion.example.com
hosts:
- {address: 192.0.2.11, role: control-plane}
- {address: 192.0.2.12, role: control-plane}
- {address: 192.0.2.13, role: control-plane}
- {address: 192.0.2.14, role: worker, labels: {tier: web}}
- {address: 192.0.2.15, role: worker, labels: {tier: web}}
