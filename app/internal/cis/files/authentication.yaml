# Written by kubeinit for the profile cis. Probes and a join's discovery have no credentials.
apiVersion: apiserver.config.k8s.io/VERSION
kind: AuthenticationConfiguration
anonymous:
  enabled: true
  conditions:
  - path: /livez
  - path: /readyz
  - path: /healthz
  - path: /api/v1/namespaces/kube-public/configmaps/cluster-info
