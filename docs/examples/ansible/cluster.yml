# One control plane and any number of workers. See ../../tasks/ansible.md.
- name: Prepare the hosts
  hosts: all
  become: true
  gather_facts: false
  tasks:
  - name: Install kubeinit
    ansible.builtin.copy: {src: kubeinit, dest: /usr/local/bin/kubeinit, mode: "0755"}

  - name: Install the kubelet and containerd
    ansible.builtin.command: /usr/local/bin/kubeinit node prepare --kubernetes-version v1.34.3 --yes -o json
    register: prepare
    changed_when: (prepare.stdout | from_json).changed

- name: Create the control plane
  hosts: control_plane
  become: true
  gather_facts: false
  tasks:
  - name: Copy the pod network
    ansible.builtin.copy: {src: kube-flannel.yml, dest: /root/kube-flannel.yml, mode: "0644"}

  - name: Run init
    ansible.builtin.command: /usr/local/bin/kubeinit init --pod-network-cidr 10.244.0.0/16 --skip-token-print -o json
    register: init
    changed_when: (init.stdout | from_json).changed

  - name: Install the pod network
    ansible.builtin.command: /usr/local/bin/kubeinit addon apply /root/kube-flannel.yml -o json
    register: addon
    changed_when: (addon.stdout | from_json).changed

- name: Join the workers
  hosts: workers
  become: true
  gather_facts: false
  tasks:
  - name: Ask what this host is
    ansible.builtin.command: /usr/local/bin/kubeinit node status -o json
    register: status
    changed_when: false

  - name: Join a host that has not joined yet
    vars:
      node: "{{ status.stdout | from_json }}"
      cluster: "{{ hostvars[groups.control_plane[0]].init.stdout | from_json }}"
    when: node.role == 'none' or node.unfinishedOperation | default('') == 'join'
    block:
    - name: Create a token
      delegate_to: "{{ groups.control_plane[0] }}"
      ansible.builtin.command: /usr/local/bin/kubeinit token create --ttl 15m -o json
      register: token
      changed_when: true
      no_log: true

    # The token goes in on stdin, where other users of the host cannot see it.
    - name: Run join
      ansible.builtin.command:
        cmd: >-
          /usr/local/bin/kubeinit join {{ cluster.endpoint }} --token-file /dev/stdin
          --discovery-token-ca-cert-hash {{ cluster.caCertHashes | join(',') }} -o json
        stdin: "{{ (token.stdout | from_json).token }}"
      register: join
      changed_when: (join.stdout | from_json).changed
      no_log: true
