# A vLLM server that uses its node's kvd. All that the two share is /run/kvd.
apiVersion: v1
kind: Pod
metadata:
  name: engine
  namespace: kvd
spec:
  securityContext:
    supplementalGroups: [9477] # may use the socket
  tolerations:
    - { key: nvidia.com/gpu, operator: Exists, effect: NoSchedule }
  containers:
    - name: vllm
      image: vllm-with-kvd:0.2.0 # docs/kubernetes.md builds it
      command: [vllm, serve, Qwen/Qwen3-0.6B]
      args:
        - --kv-transfer-config
        # Without cuda_vmm, the two would have to be one user and share namespaces.
        - >-
          {"kv_connector": "KvdConnector", "kv_role": "kv_both",
          "kv_connector_extra_config": {"cuda_vmm": true}}
      env:
        - { name: KVD_SOCKET, value: /run/kvd/kvd.sock }
        - { name: VLLM_CACHE_ROOT, value: /var/cache/vllm }
      ports:
        - { name: http, containerPort: 8000 }
      readinessProbe:
        httpGet: { path: /health, port: http }
      resources:
        limits: { nvidia.com/gpu: 1 }
      volumeMounts:
        # The directory, not the socket: each daemon makes a new one.
        - { name: kvd, mountPath: /run/kvd, readOnly: true }
        - { name: cache, mountPath: /var/cache/vllm }
        - { name: shm, mountPath: /dev/shm } # vLLM's own, for its workers
  volumes:
    - name: kvd
      hostPath: { path: /run/kvd, type: DirectoryOrCreate }
    # So that the weights are hashed once on each node, not at each start.
    - name: cache
      hostPath: { path: /var/cache/vllm, type: DirectoryOrCreate }
    - name: shm
      emptyDir: { medium: Memory }
