"""Model-written rows with records, Portuguese dates and unspaced text. Training never sees a test value."""

import json
import random

MONTHS = [
    "janeiro",
    "fevereiro",
    "março",
    "abril",
    "maio",
    "junho",
    "julho",
    "agosto",
    "setembro",
    "outubro",
    "novembro",
    "dezembro",
]
NUMBERS = dict(
    zip(
        (2, 3, 4, 5, 6, 8, 9, 10, 20, 7, 30),
        ["dois", "três", "quatro", "cinco", "seis", "oito", "nove", "dez", "vinte", "sete", "trinta"],
        strict=True,
    )
)
GOODS = [
    "cadernos",
    "lápis",
    "copos",
    "pratos",
    "baldes",
    "martelos",
    "tapetes",
    "espelhos",
    "queijos",
    "livros",
    "sapatos",
    "pregos",
    "vasos",
    "potes",
    "sacos",
    "garfos",
    "bancos",
    "cestos",
    "panos",
    "fios",
    "tijolos",
    "pincéis",
    "relógios",
    "ventiladores",
    "travesseiros",
]
CITIES = [
    "北京",
    "上海",
    "石家庄",
    "乌鲁木齐",
    "成都",
    "杭州",
    "武汉",
    "西安",
    "南京",
    "重庆",
    "天津",
    "苏州",
    "长沙",
    "青岛",
    "大连",
    "厦门",
    "昆明",
    "合肥",
    "福州",
    "哈尔滨",
]


def _pick(rng, values, unseen):
    cut = len(values) * 4 // 5
    return rng.choice(values[cut:] if unseen else values[:cut])


def _row(text, answer):
    return {"prompt": text, "completion": json.dumps(answer, ensure_ascii=False)}


def orders(count, unseen=False):
    rng, rows = random.Random(unseen), []
    for _ in range(count):
        items = [(_pick(rng, list(NUMBERS), unseen), _pick(rng, GOODS, unseen)) for _ in range(rng.randint(1, 3))]
        said = " e ".join(f"{NUMBERS[n] if rng.random() < 0.6 else n} {name}" for n, name in items)
        day, month, urgent = _pick(rng, range(1, 29), unseen), rng.randint(1, 12), rng.random() < 0.5
        date = rng.choice([f"{day} de {MONTHS[month - 1]}", f"{day:02}/{month:02}/2026"])
        text = f"{rng.choice(['Quero', 'Preciso de', 'Mande'])} {said} para {date}{', com urgência' * urgent}."
        lines = [{"quantidade": n, "produto": name} for n, name in items]
        rows.append(_row(text, {"itens": lines, "entrega": {"data": f"2026-{month:02}-{day:02}", "urgente": urgent}}))
    return rows


def trips(count, unseen=False):
    rng, rows = random.Random(unseen), []
    for _ in range(count):
        origin, goal = (_pick(rng, CITIES, unseen) for _ in range(2))
        form = rng.choice(["我想从{}去{}旅游", "请帮我订从{}到{}的车票", "明天从{}飞往{}的航班有吗"])
        rows.append(_row(form.format(origin, goal), {"from": origin, "to": goal}))
    return rows
