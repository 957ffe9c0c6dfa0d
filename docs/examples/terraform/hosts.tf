# Prints kubeinit's Hosts document. See ../../tasks/terraform.md.

locals {
  ssh_user = "ops"

  # Take these from your resources, as in aws_instance.control_plane[*].private_ip.
  control_planes = ["192.0.2.11"]
  workers        = ["192.0.2.14", "192.0.2.15"]
}

output "kubeinit_hosts" {
  value = yamlencode({
    apiVersion = "config.kubeinit/v1"
    kind       = "Hosts"
    ssh        = { user = local.ssh_user }
    hosts = concat(
      [for address in local.control_planes : { address = address, role = "control-plane" }],
      [for address in local.workers : { address = address, role = "worker" }],
    )
  })
}
