# Values for the Helm chart of prometheus-adapter. By Little's law, the rate of the total request time is the mean number
# of requests in flight. Unlike a sampled gauge, it misses no burst.
rules:
  custom:
    - seriesQuery: vkserve_request_seconds_sum{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name: { matches: .*, as: vkserve_requests_in_flight }
      metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[2m]))
