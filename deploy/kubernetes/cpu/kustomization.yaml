apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - namespace.yaml
  - priority-class.yaml
  - network-policy.yaml
  - daemonset.yaml
images:
  - name: kvd
    newName: kvd # where you pushed it
    newTag: 0.2.0
