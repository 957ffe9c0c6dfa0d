# The .deb and the .rpm. hack/dist runs nfpm in the directory of a tarball's files.
# They own no file of the kubeadm or kubelet packages, and depend on neither: kubelets come from many sources.
name: kubeinit
arch: ${GOARCH}
version: ${VERSION}
section: admin
maintainer: The kubeinit authors
homepage: https://github.com/kubeinit/kubeinit
license: Apache-2.0
description: |
  Turns Linux hosts into a Kubernetes cluster
  It takes kubeadm's commands, configuration files and clusters, and is safe to run again.
contents:
  - {src: kubeinit, dst: /usr/bin/kubeinit}
  - {src: man/*.1.gz, dst: /usr/share/man/man1/}
  - {src: completion/kubeinit.bash, dst: /usr/share/bash-completion/completions/kubeinit}
  - {src: completion/kubeinit.fish, dst: /usr/share/fish/vendor_completions.d/kubeinit.fish}
  - {src: completion/kubeinit.zsh, dst: /usr/share/zsh/vendor-completions/_kubeinit, packager: deb}
  - {src: completion/kubeinit.zsh, dst: /usr/share/zsh/site-functions/_kubeinit, packager: rpm}
  - {src: LICENSE, dst: /usr/share/doc/kubeinit/copyright, packager: deb}
  - {src: LICENSE, dst: /usr/share/licenses/kubeinit/LICENSE, packager: rpm, type: license}
