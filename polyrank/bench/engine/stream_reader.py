"""The client of the front end's benchmark, a program that needs only the standard library.

Given a port, a key, a number of streams and of tokens, it reads that many chats, and prints their events and tokens.
"""

import asyncio
import json
import re
import sys


async def _chat(port: int, key: str, number: int, tokens: int) -> bytes:
    fields = {"max_tokens": tokens, "stream": True, "stream_options": {"include_usage": True}}
    body = json.dumps({"messages": [{"role": "user", "content": f"Chat {number}"}], **fields})
    headers = f"host: localhost\r\nauthorization: Bearer {key}\r\nconnection: close\r\ncontent-length: {len(body)}"
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
    reply = await reader.read()
    writer.close()
    return reply


async def _main(port: int, key: str, streams: int, tokens: int) -> None:
    replies = b"".join(await asyncio.gather(*(_chat(port, key, number, tokens) for number in range(streams))))
    billed = re.findall(rb'"completion_tokens":(\d+)', replies)
    print(replies.count(b'"delta":'), sum(map(int, billed)))


if __name__ == "__main__":
    asyncio.run(_main(int(sys.argv[1]), sys.argv[2], int(sys.argv[3]), int(sys.argv[4])))
