"""A publish, a pull over HTTPS and a live update, with only the standard library beside an installed pt2kit.

Usage: relay.py PT2 DEMO_FOLDER CERTIFICATE KEY. The machine must trust the certificate, which is for localhost.
"""

import http.server
import ssl
import subprocess
import sys
import threading

import pt2kit

pt2, demo, certificate, key = sys.argv[1:]
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(certificate, key)
server.socket = context.wrap_socket(server.socket, server_side=True)
threading.Thread(target=server.serve_forever, daemon=True).start()
url = f"https://localhost:{server.server_port}/channel"


def run(*words):
    subprocess.run([pt2, *words], check=True)


run("materialize", f"{demo}/ranker.pt2", "--weights", f"{demo}/checkpoint.safetensors", "-o", "first.pt2")
run("apply-delta", "first.pt2", f"{demo}/step_1.safetensors", "-o", "second.pt2")
run("publish", "channel", "first.pt2", "--new-version", "first")
run("pull", url, "replica.pt2")
weights = pt2kit.load(url)

pt2kit.Publisher("channel").publish("second.pt2", version="second")
assert pt2kit.diff("second.pt2", weights)["differs"]
assert weights.pull(url) and not pt2kit.diff("second.pt2", weights)["differs"]
run("pull", url, "replica.pt2")
run("diff", "replica.pt2", "second.pt2")
