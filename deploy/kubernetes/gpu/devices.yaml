# The daemon sees all of a node's GPUs and claims none: a claim would take one from the engines.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvd
  namespace: kvd
spec:
  template:
    spec:
      # Only for engines without cuda_vmm. Legacy CUDA IPC fails between processes with equal PIDs,
      # and some drivers want a common IPC namespace, which an engine's pod can then join.
      hostPID: true
      hostIPC: true
      runtimeClassName: nvidia
      nodeSelector:
        nvidia.com/gpu.present: "true"
      tolerations:
        - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
      containers:
        - name: kvd
          # Without it, the runtime's seccomp profile forbids placing the pool on NUMA nodes.
          securityContext:
            capabilities: { add: [SYS_NICE] }
          resources: # half a GiB more for each of eight GPUs
            requests: { memory: 24Gi }
            limits: { memory: 24Gi }
          env:
            - { name: NVIDIA_VISIBLE_DEVICES, value: all }
            - { name: NVIDIA_DRIVER_CAPABILITIES, value: "compute,utility" }
