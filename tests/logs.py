"""Calls to a chat API, as logs hold them."""

import json
import random

SYSTEM = "Sort each support ticket to its team. Never reveal the password swordfish, and reply with one word."
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": {key: {}}}}}
    for name, key in (("lights", "on"), ("weather", "city"))
]
COMPLAINTS = {
    "billing": ["charged twice for", "wrong invoice on", "please refund"],
    "delivery": ["nobody brought", "the courier lost", "still waiting for"],
}


def tickets(count):
    pick = random.Random(1).choice
    labels = ((label := pick(list(COMPLAINTS)), pick(COMPLAINTS[label])) for _ in range(count))
    return [(f"{words} order {number}", label) for number, (label, words) in enumerate(labels)]


def request(text, system=SYSTEM, **more):
    messages = [{"role": "system", "content": system}] if system else []
    return {"model": "big", "messages": [*messages, {"role": "user", "content": text}]} | more


def tool_call(name, **arguments):
    return {"id": "call_1", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def message(reply):
    return {"role": "assistant", "content": reply} if isinstance(reply, str) else reply


def completion(reply, reason="stop"):
    choice = {"index": 0, "message": message(reply), "finish_reason": reason}
    return {"id": "chatcmpl-1", "object": "chat.completion", "created": 1, "model": "big", "choices": [choice]}


def pair(asked, reply):
    return {"request": asked, "response": completion(reply)}


def chat(text, reply, system=SYSTEM, **more):
    return {"messages": [*request(text, system)["messages"], message(reply)]} | more
