# Values for the Helm chart of prometheus-adapter. The seconds that requests take in each second are the mean number in
# flight, which unlike a sampled gauge misses no burst.
rules:
  custom:
    - seriesQuery: vkserve_request_seconds_sum{namespace!="",pod!=""}
      resources:
        overrides:
          namespace: { resource: namespace }
          pod: { resource: pod }
      name: { matches: .*, as: vkserve_requests_in_flight }
      metricsQuery: sum by (<<.GroupBy>>) (rate(<<.Series>>{<<.LabelMatchers>>}[2m]))
