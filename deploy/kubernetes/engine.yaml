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
      image: vllm-with-kvd:0.1.0 # docs/kubernetes.md builds it
      command: [vllm, serve, Qwen/Qwen3-0.6B]
      args:
        - --kv-transfer-config
        - '{"kv_connector": "KvdConnector", "kv_role": "kv_both"}'
      env:
        - { name: KVD_SOCKET, value: /run/kvd/kvd.sock }
      ports:
        - { name: http, containerPort: 8000 }
      readinessProbe:
        httpGet: { path: /health, port: http }
      resources:
        limits: { nvidia.com/gpu: 1 }
      volumeMounts:
        # The directory, not the socket: each daemon makes a new one.
        - { name: kvd, mountPath: /run/kvd, readOnly: true }
        - { name: shm, mountPath: /dev/shm } # vLLM's own, for its workers
  volumes:
    - name: kvd
      hostPath: { path: /run/kvd, type: DirectoryOrCreate }
    - name: shm
      emptyDir: { medium: Memory }
