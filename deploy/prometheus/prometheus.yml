# A whole configuration. If you have one already, add the rule file and the job to it.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - kvd-alerts.yml

scrape_configs:
  - job_name: kvd # the alerts and the dashboard go by this name
    static_configs:
      - targets: ["127.0.0.1:9477"] # each node's metrics_listen

  # KvdDaemonAway and KvdWrongBlocks read the engines' own /metrics, under any job name.
  # - job_name: engines
  #   static_configs:
  #     - targets: ["127.0.0.1:8000"]
