groups:
  - name: vkserve
    rules:
      - alert: VkserveDown
        expr: up{job="vkserve"} == 0
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."

      - alert: VkserveNotReady
        expr: vkserve_ready == 0
        for: 10m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its status page says why."

      - alert: VkserveRequestsFailing
        expr: |
          sum by (job, model) (rate(vkserve_requests_total{outcome="failed"}[5m]))
            / sum by (job, model) (rate(vkserve_requests_total[5m])) > 0.01
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: VkserveThreadStuck
        expr: vkserve_stuck_threads > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} has a thread stuck in a driver. Only a restart frees what it holds."

      - alert: VkserveOverloaded
        expr: |
          sum by (job, model) (rate(vkserve_requests_total{outcome=~"overloaded|expired"}[5m]))
            / sum by (job, model) (rate(vkserve_requests_total[5m])) > 0.05
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} refuses or times out {{ $value | humanizePercentage }} of its requests."

      - alert: VkserveSlow
        expr: histogram_quantile(0.99, sum by (job, model, le) (rate(vkserve_request_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The 99th percentile of {{ $labels.model }} is {{ $value | humanizeDuration }}."

      - alert: VkserveModelUnavailable
        expr: vkserve_model_ready == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} cannot serve on {{ $labels.instance }}. The status page says why."

      - alert: VkserveModelRestarted
        expr: increase(vkserve_model_restarts_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.model }} crashed or lost its device on {{ $labels.instance }}."

      - alert: VkserveDeviceLost
        expr: increase(vkserve_device_rebuilds_total[15m]) > 0 or vkserve_device_ready == 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.device }} failed on {{ $labels.instance }}. See the kernel's log."

      - alert: VkserveThrashing
        expr: |
          sum by (job, instance) (rate(vkserve_page_ins_total[5m]))
            / sum by (job, instance) (rate(vkserve_requests_total[5m])) > 0.25
          and sum by (job, instance) (rate(vkserve_page_ins_total[5m])) > 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} pages a model in for {{ $value | humanizePercentage }} of its requests."
