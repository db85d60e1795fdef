# A patch that makes ../engine.yaml an engine of the tenant search. It mounts no other socket.
apiVersion: v1
kind: Pod
metadata:
  name: engine
  namespace: kvd
spec:
  securityContext:
    supplementalGroups: [9481]
  volumes:
    - name: kvd
      hostPath: { path: /run/kvd-tenants/search, type: DirectoryOrCreate }
    # vLLM runs code from its cache, so tenants must not share one.
    - name: cache
      hostPath: { path: /var/cache/vllm-search, type: DirectoryOrCreate }
