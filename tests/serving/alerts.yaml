# A healthy replica's series, in promtool's notation with a step of a minute, and what changes for each alert to fire.
healthy:
  up{}: 1+0x30
  vkserve_ready{}: 1+0x30
  vkserve_stuck_threads{}: 0+0x30
  vkserve_device_ready{device="d"}: 1+0x30
  vkserve_device_rebuilds_total{device="d"}: 2+0x30
  vkserve_model_ready{model="m"}: 1+0x30
  vkserve_model_restarts_total{model="m"}: 2+0x30
  vkserve_page_ins_total{model="m"}: 0+100x30
  vkserve_requests_total{model="m",outcome="succeeded"}: 0+1000x30
  vkserve_requests_total{model="m",outcome="invalid"}: 0+100x30
  vkserve_requests_total{model="m",outcome="expired"}: 0+10x30
  vkserve_requests_total{model="m",outcome="failed"}: 0+1x30
  vkserve_request_seconds_bucket{model="m",le="0.5"}: 0+995x30
  vkserve_request_seconds_bucket{model="m",le="5"}: 0+1000x30
  vkserve_request_seconds_bucket{model="m",le="+Inf"}: 0+1000x30
VkserveDown:
  up{}: 0+0x30
VkserveNotReady:
  vkserve_ready{}: 0+0x30
VkserveRequestsFailing:
  vkserve_requests_total{model="m",outcome="failed"}: 0+20x30
VkserveThreadStuck:
  vkserve_stuck_threads{}: 1+0x30
VkserveOverloaded:
  vkserve_requests_total{model="m",outcome="expired"}: 0+100x30
VkserveSlow:
  vkserve_request_seconds_bucket{model="m",le="0.5"}: 0+950x30
VkserveModelUnavailable:
  vkserve_model_ready{model="m"}: 0+0x30
VkserveModelRestarted:
  vkserve_model_restarts_total{model="m"}: 2+0x20 3+0x9
VkserveDeviceLost:
  vkserve_device_rebuilds_total{device="d"}: 2+0x20 3+0x9
VkserveThrashing:
  vkserve_page_ins_total{model="m"}: 0+500x30
