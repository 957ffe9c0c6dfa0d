# Written by kubeinit for the profile cis. The first rule that matches a request decides.
apiVersion: audit.k8s.io/v1
kind: Policy
omitStages: [RequestReceived]
omitManagedFields: true
rules:
# Who has touched what may hold a credential, and never the content.
- level: Metadata
  resources:
  - {group: "", resources: [secrets, configmaps, serviceaccounts/token]}
  - {group: authentication.k8s.io, resources: [tokenreviews]}
# What the cluster does all day by itself.
- level: None
  nonResourceURLs: [/healthz*, /livez*, /readyz*]
- level: None
  verbs: [get, update]
  resources: [{group: coordination.k8s.io, resources: [leases]}]
- level: None
  verbs: [create, patch]
  resources: [{group: "", resources: [events]}, {group: events.k8s.io, resources: [events]}]
- level: None
  verbs: [get, list, watch]
  users: [system:apiserver, system:kube-controller-manager, system:kube-scheduler]
- level: None
  verbs: [get, list, watch]
  userGroups: [system:nodes]
  resources: [{group: "", resources: [nodes, pods, services]}, {group: storage.k8s.io}, {group: node.k8s.io}]
# Changes to who may do what, with their content.
- level: Request
  verbs: [create, update, patch, delete, deletecollection]
  resources:
  - {group: rbac.authorization.k8s.io}
  - {group: "", resources: [namespaces]}
  - {group: networking.k8s.io, resources: [networkpolicies]}
# All the rest, such as changes to workloads, exec, port-forward and proxy. A pod's variables may hold passwords, so no content.
- level: Metadata
