# The rules of `monitoring.alerts`. The chart fills in the job label of its PodMonitor.
groups:
  - name: shardfeed
    rules:
      - alert: ShardfeedDown
        expr: absent(up{job="JOB"} == 1)
        for: 5m
        labels: {severity: critical, job: "JOB"}
        annotations:
          summary: No replica of JOB answers.
      - alert: ShardfeedDatasetNotReady
        expr: shardfeed_dataset_ready{job="JOB"} == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Dataset {{ $labels.dataset }} is not ready on {{ $labels.pod }}. Its log says why.
      - alert: ShardfeedTrainersWaiting
        expr: >-
          sum by (namespace, job, dataset) (rate(shardfeed_trainer_wait_seconds_total{job="JOB"}[5m]))
          / sum by (namespace, job, dataset) (rate(shardfeed_trainer_seconds_total{job="JOB"}[5m]))
          > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Trainers wait for {{ $labels.dataset }} {{ $value | humanizePercentage }} of the time.
      # A series appears with its first deaths, which `increase` would miss. So a series that is new
      # on a pod that was scraped before counts in full.
      - alert: ShardfeedWorkersDying
        expr: >-
          sum by (namespace, job, dataset) (
            (
              (shardfeed_deaths_total{job="JOB"} unless shardfeed_deaths_total{job="JOB"} offset 15m)
              and on (pod) up{job="JOB"} offset 15m == 1
            )
            or increase(shardfeed_deaths_total{job="JOB"}[15m])
          ) >= 3
        labels: {severity: warning}
        annotations:
          summary: Workers of {{ $labels.dataset }} keep dying. `shardfeed status` says why.
      - alert: ShardfeedReloadFailed
        expr: increase(shardfeed_reload_failures_total{job="JOB"}[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: A reload failed on {{ $labels.pod }}. It keeps its old config until it restarts.
      - alert: ShardfeedQueueLostBatches
        expr: >-
          sum by (namespace, job, dataset) (increase(shardfeed_queue_lost_batches_total{job="JOB"}[1h]))
          > 0
        labels: {severity: warning}
        annotations:
          summary: A queue of {{ $labels.dataset }} has lost batches.
