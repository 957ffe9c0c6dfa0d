# Flannel with the VXLAN backend, for the lab's image.
{apiVersion: v1, kind: Namespace, metadata: {name: kube-flannel}}
---
{apiVersion: v1, kind: ServiceAccount, metadata: {name: flannel, namespace: kube-flannel}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: flannel}
rules:
- {apiGroups: [""], resources: [pods], verbs: [get]}
- {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
- {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: flannel}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: flannel}
subjects: [{kind: ServiceAccount, name: flannel, namespace: kube-flannel}]
---
apiVersion: v1
kind: ConfigMap
metadata: {name: flannel, namespace: kube-flannel}
data:
  cni-conf.json: |
    {"name": "cbr0", "cniVersion": "0.3.1", "plugins": [
      {"type": "flannel", "delegate": {"hairpinMode": true, "isDefaultGateway": true}},
      {"type": "portmap", "capabilities": {"portMappings": true}}]}
  net-conf.json: |
    {"Network": "10.244.0.0/16", "Backend": {"Type": "vxlan"}}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {name: flannel, namespace: kube-flannel}
spec:
  selector: {matchLabels: {app: flannel}}
  template:
    metadata: {labels: {app: flannel}}
    spec:
      hostNetwork: true
      serviceAccountName: flannel
      tolerations: [{operator: Exists, effect: NoSchedule}]
      volumes:
      - {name: config, configMap: {name: flannel}}
      - {name: run, hostPath: {path: /run/flannel}}
      - {name: plugins, hostPath: {path: /opt/cni/bin}}
      - {name: networks, hostPath: {path: /etc/cni/net.d}}
      initContainers:
      - name: install-plugin
        image: ghcr.io/flannel-io/flannel:v0.28.4
        command: [cp, -f, /flannel, /opt/cni/bin/flannel]
        volumeMounts: [{name: plugins, mountPath: /opt/cni/bin}]
      - name: install-network
        image: ghcr.io/flannel-io/flannel:v0.28.4
        command: [cp, -f, /etc/kube-flannel/cni-conf.json, /etc/cni/net.d/10-flannel.conflist]
        volumeMounts: [{name: networks, mountPath: /etc/cni/net.d}, {name: config, mountPath: /etc/kube-flannel}]
      containers:
      - name: flannel
        image: ghcr.io/flannel-io/flannel:v0.28.4
        args: [--ip-masq, --kube-subnet-mgr]
        securityContext: {capabilities: {add: [NET_ADMIN, NET_RAW]}}
        env:
        - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        volumeMounts: [{name: run, mountPath: /run/flannel}, {name: config, mountPath: /etc/kube-flannel}]
