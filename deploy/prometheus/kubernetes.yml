# prometheus.yml for a Prometheus in the cluster. It must be allowed to list and watch kvd's pods.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - kvd-alerts.yml

scrape_configs:
  - job_name: kvd # the alerts and the dashboard go by this name
    kubernetes_sd_configs:
      - role: pod
        namespaces:
          names: [kvd]
    relabel_configs:
      - action: keep
        source_labels:
          - __meta_kubernetes_pod_label_app_kubernetes_io_name
          - __meta_kubernetes_pod_container_port_name
        regex: kvd;metrics
      # A node's series go on across an upgrade, as its cache does.
      - source_labels: [__meta_kubernetes_pod_node_name]
        target_label: instance
