apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: kvd
  namespace: kvd
spec:
  template:
    spec:
      securityContext:
        # The daemon can give a socket only a group that it is in.
        supplementalGroups: [9481, 9482]
      initContainers:
        # An engine that came first has had the kubelet make its tenant's folder, for root.
        - name: tenants
          image: kvd
          command:
            - sh
            - -ec
            - |
              install -d -m 0750 -o 9477 -g 9481 /run/kvd-tenants/search
              install -d -m 0750 -o 9477 -g 9482 /run/kvd-tenants/chat
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL], add: [CHOWN, FOWNER] }
          volumeMounts:
            - { name: tenants, mountPath: /run/kvd-tenants }
      containers:
        - name: kvd
          env:
            - { name: KVD_CONFIG, value: /etc/kvd/kvd.toml }
          volumeMounts:
            - { name: tenants, mountPath: /run/kvd-tenants }
            - { name: settings, mountPath: /etc/kvd, readOnly: true }
      volumes:
        # Not below /run/kvd, which the operator's own engines mount.
        - name: tenants
          hostPath: { path: /run/kvd-tenants, type: DirectoryOrCreate }
        - name: settings
          configMap: { name: kvd-tenants }
