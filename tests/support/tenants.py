"""A server with keys, and its tenants' clients."""

import httpx

ADMIN = {"authorization": "Bearer boss"}
ASK = {"prompt": [5, 6, 7], "max_tokens": 4, "ignore_eos": True, "temperature": 0}


class Client:
    """`httpx.Client`'s methods, with a key."""

    def __init__(self, http, key, **headers):
        self._http, self.headers = http, {"authorization": f"Bearer {key}", **headers}

    def __getattr__(self, name):
        return lambda *arguments, **options: getattr(self._http, name)(*arguments, headers=self.headers, **options)

    def ask(self, **fields) -> httpx.Response:
        return self.post("/v1/completions", json=ASK | fields)

    def upload(self, name, folder, **fields):
        return self.put(
            f"/v1/adapters/{name}",
            files={each.name: each.read_bytes() for each in folder.glob("adapter_*")},
            data=fields,
        )


def tenant(http, name, **settings):
    http.put(f"/admin/tenants/{name}", json=settings, headers=ADMIN).raise_for_status()
    made = http.post(f"/admin/tenants/{name}/keys", headers=ADMIN).json()
    client = Client(http, made["key"])
    client.key, client.key_id = made["key"], made["id"]
    return client
