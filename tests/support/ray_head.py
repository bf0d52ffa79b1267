"""A Ray cluster for tests to join, on loopback. It prints its address, and lasts until its input ends.

Given a Serve config's application as JSON, and a port, it runs that behind Ray's own proxy, as KubeRay would.
"""

import json
import pkgutil
import sys
from unittest import mock

import ray
from ray import serve

with mock.patch("ray._private.node.Node.start_api_server"):  # see polyrank/cluster/deploy.py
    context = ray.init("local", num_cpus=4, object_store_memory=200 << 20, include_dashboard=False, log_to_driver=False)
try:
    print(context.address_info["gcs_address"], flush=True)
    for line in sys.stdin:
        application, port = json.loads(line)
        serve.start(http_options={"host": "127.0.0.1", "port": port})
        serve.run(pkgutil.resolve_name(application["import_path"])(application["args"]))
        print("running", flush=True)
finally:
    ray.shutdown()
