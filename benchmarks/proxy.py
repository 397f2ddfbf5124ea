"""nginx on the shipped configuration, with only its addresses changed. The tests use it too."""

from pathlib import Path


def nginx_command(folder, port, shards):
    """`shards` gives the ports of each one's replicas."""
    shipped = (Path(__file__).parent.parent / "deploy/nginx.conf").read_text()
    shipped = shipped.replace("listen 8000", f"listen 127.0.0.1:{port}")
    for name, ports in shards.items():
        shipped = shipped.replace(f"server {name}:8000;", "".join(f"server 127.0.0.1:{each};" for each in ports))
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    main = "daemon off; master_process off; user root; pid pid; events {}"
    Path(folder, "nginx.conf").write_text(f"{main} http {{ access_log off; {paths}\n{shipped} }}")
    return ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"]
