"""Seeded documents whose values are not written as their schemas want them, each with its right extraction.

`REPORTED` are the kinds in docs/answers.md. `TUNING` are the others, on which wordings and thresholds are chosen.
"""

import random
from datetime import date, timedelta
from typing import NamedTuple

SYSTEM = "You extract data from documents."
NAMES = ("Ada Lindqvist", "Omar Haddad", "Mei Tanaka", "Ivan Petrov", "Grace Okafor", "Luis Ortega")
DATE = {"type": "string", "format": "date"}


class Document(NamedTuple):
    text: str
    schema: dict
    expected: dict


def generate(kind, index):
    text, fields = (REPORTED | TUNING)[kind](random.Random(f"{kind} {index}"))
    properties = {key: schema for key, (schema, _) in fields.items()}
    schema = {
        "type": "object",
        "properties": properties,
        "required": list(fields),
        "additionalProperties": False,
    }
    return Document(text, schema, {key: value for key, (_, value) in fields.items()})


def _day(rng):
    """A date, and one way of writing it. It is past the 12th, so that no form is ambiguous."""
    day = date(2025, rng.randint(1, 12), 13) + timedelta(rng.randint(0, 15))
    return day.isoformat(), day.strftime(rng.choice(["%m/%d/%Y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y"]))


def _text(description, **keywords):
    return {"type": "string", "description": description, **keywords}


def _whole(description, **keywords):
    return {"type": "integer", "description": description, **keywords}


def receipt(rng):
    (day, written), cents = _day(rng), rng.randint(500, 9000)
    sign, currency = rng.choice([("€", "EUR"), ("£", "GBP"), ("US$", "USD")])
    how, method = rng.choice([("VISA ****4417", "card"), ("Notes and coins", "cash"), ("Mastercard", "card")])
    text = f"Corner Books\n{written}\nTOTAL {sign}{cents / 100:.2f}\nTendered: {how}"
    return text, {
        "day": (DATE, day),
        "currency": (_text("ISO 4217 code", pattern="^[A-Z]{3}$"), currency),
        "amount": (_whole("The total in cents"), cents),
        "method": ({"enum": ["card", "cash", "voucher"]}, method),
    }


def booking(rng):
    (day, written), name, hour, friends = _day(rng), rng.choice(NAMES), rng.randint(5, 9), rng.randint(2, 6)
    minute = rng.choice(["15", "30", "45"])
    text = (
        f"Hi, {name} here. A table on {written} at {hour}:{minute} pm please, for me and {friends} friends."
    )
    return text, {
        "name": (_text("Surname only"), name.split()[1]),
        "day": (DATE, day),
        "time": (_text("24-hour clock", pattern="^([01][0-9]|2[0-3]):[0-5][0-9]$"), f"{hour + 12}:{minute}"),
        "seats": ({"type": "integer", "minimum": 1}, friends + 1),
    }


def incident(rng):
    (day, written), hour, hours, host = _day(rng), rng.randint(10, 21), rng.randint(2, 5), rng.randint(2, 250)
    word, level = rng.choice([("CRIT", "high"), ("WARN", "medium"), ("INFO", "low")])
    text = (
        f"[{word}] {written} {hour}:20:00 UTC: 10.4.0.{host}:8443 went down. It was back after {hours} hours."
    )
    return text, {
        "began": ({"type": "string", "format": "date-time"}, f"{day}T{hour}:20:00Z"),
        "address": ({"type": "string", "format": "ipv4"}, f"10.4.0.{host}"),
        "outage": ({"type": "string", "format": "duration"}, f"PT{hours}H"),
        "level": ({"enum": ["low", "medium", "high"], "description": "INFO is low, and CRIT is high"}, level),
    }


def contact(rng):
    name, area, line = rng.choice(NAMES), rng.randint(201, 989), rng.randint(1000, 9999)
    city, state = rng.choice([("Austin, Texas", "TX"), ("Reno, Nevada", "NV"), ("Mesa, Arizona", "AZ")])
    user = name.split()[0].lower()
    text = f"{name}, Acme Tools, {city}\nCall ({area}) 555-{line} or write to {user} at acme dot com\nwww.acme.com"
    return text, {
        "phone": (_text("E.164, a US number", pattern=r"^\+1[0-9]{10}$"), f"+1{area}555{line}"),
        "email": ({"type": "string", "format": "email"}, f"{user}@acme.com"),
        "state": (_text("Postal abbreviation", maxLength=2), state),
        "company": ({"type": "string"}, "Acme Tools"),
    }


def parcel(rng):
    (day, written), grams, number = _day(rng), rng.randint(11, 95) * 100, rng.randint(10000, 99999)
    place, country = rng.choice(
        [("Bremen, Germany", "DE"), ("Bern, Switzerland", "CH"), ("Vigo, Spain", "ES")]
    )
    text = f"Parcel px {number} left for {place} on {written}. It weighs {grams / 1000} kg."
    return text, {
        "tracking": ({"type": "string", "pattern": "^PX-[0-9]{5}$"}, f"PX-{number}"),
        "sent": (DATE, day),
        "country": (_text("ISO 3166 alpha-2", pattern="^[A-Z]{2}$"), country),
        "weight": (_whole("Grams"), grams),
    }


def review(rng):
    (day, written), stars, name = _day(rng), rng.choice([1, 2, 4, 5]), rng.choice(NAMES)
    words = "Boils fast, I love it." if stars > 3 else "It leaked within a week."
    text = f"{name} wrote on {written}: {words} {stars * 2}/10"
    return text, {
        "author": ({"type": "string"}, name),
        "posted": (DATE, day),
        "stars": (_whole("Out of five", minimum=1, maximum=5), stars),
        "mood": ({"enum": ["pos", "neg"]}, "pos" if stars > 3 else "neg"),
    }


REPORTED = {"receipt": receipt, "booking": booking, "incident": incident, "contact": contact}
TUNING = {"parcel": parcel, "review": review}
