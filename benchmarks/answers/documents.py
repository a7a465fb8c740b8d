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


def meeting(rng):
    hour, quarters, room = rng.randint(1, 5), rng.choice([3, 5, 6]), rng.randint(2, 9)
    length = {3: "three quarters of an hour", 5: "an hour and a quarter", 6: "1.5 hours"}[quarters]
    name, weekday = rng.choice([("Tuesday", "TU"), ("Friday", "FR")])
    text = f"Budget review, every {name} at {hour}:30 PM UTC for {length}. Join at meet.example.org/r{room}"
    return text, {
        "starts": ({"type": "string", "format": "time"}, f"{hour + 12}:30:00Z"),
        "minutes": ({"type": "integer"}, quarters * 15),
        "weekday": ({"enum": ["MO", "TU", "WE", "TH", "FR"]}, weekday),
        "link": ({"type": "string", "format": "uri"}, f"https://meet.example.org/r{room}"),
    }


def payslip(rng):
    euros, rate, month = rng.randint(2100, 6900), rng.randint(18, 42), rng.randint(1, 12)
    groups = [f"NL{rng.randint(10, 99)}", "ABNA", *(str(rng.randint(1000, 9999)) for _ in range(2)), "07"]
    gross = rng.choice([f"{euros:,}.50", f"{euros:,}".replace(",", ".") + ",50"])
    text = f"Payslip {month:02}/2025\nGross EUR {gross}\nTax rate {rate}%\nPaid to {' '.join(groups)}"
    return text, {
        "period": ({"type": "string", "pattern": "^[0-9]{4}-[0-9]{2}$"}, f"2025-{month:02}"),
        "gross": ({"type": "number"}, euros + 0.5),
        "tax_rate": ({"type": "number", "minimum": 0, "maximum": 1}, rate / 100),
        "iban": ({"type": "string", "pattern": "^[A-Z]{2}[0-9]{2}[A-Z0-9]{14}$"}, "".join(groups)),
    }


def ticket(rng):
    (day, written), line, has_date = _day(rng), rng.randint(100, 999), rng.random() < 0.5
    words, topic = rng.choice(
        [("I was charged twice.", "billing"), ("The app crashes.", "bug"), ("I lost my password.", "access")]
    )
    deadline = f" Please fix it by {written}." if has_date else ""
    text = f"Ticket #{line}: {words}{deadline} Ring me in London on 020 7946 0{line}."
    return text, {
        "id": (
            {"type": "string", "pattern": "^T[0-9]{6}$", "description": "Padded with zeros"},
            f"T000{line}",
        ),
        "topic": ({"enum": ["billing", "bug", "access"]}, topic),
        "due": ({"anyOf": [DATE, {"type": "null"}]}, day if has_date else None),
        "phone": ({"type": "string", "pattern": r"^\+44[0-9]{10}$"}, f"+442079460{line}"),
    }


def listing(rng):
    price, hour, (day, written) = rng.randint(210, 990) * 1000, rng.randint(1, 6), _day(rng)
    words, kind = rng.choice([("Condo", "apartment"), ("Bungalow", "house"), ("Vacant lot", "land")])
    asked = rng.choice([f"${price:,}", f"${price // 1000}K"])
    text = f"{words} on Elm Road, {asked}. Viewing on {written} at {hour}.15pm."
    return text, {
        "kind": ({"enum": ["house", "apartment", "land"]}, kind),
        "price": ({"type": "integer"}, price),
        "viewing": (_text("The day", pattern=r"^\d{4}-\d{2}-\d{2}$"), day),
        "at": ({"type": "string", "pattern": r"^\d{2}:\d{2}$"}, f"{hour + 12}:15"),
        "agent": ({"type": ["string", "null"]}, None),
    }


def flight(rng):
    (day, written), price = _day(rng), rng.randint(11, 39) * 100
    city, airport = rng.choice([("Lisbon", "LIS"), ("Dublin", "DUB"), ("Vienna", "VIE")])
    words, cabin = rng.choice([("coach", "economy"), ("business class", "business")])
    text = f"Find me a flight to {city} on {written}, in {words}, for ${price:,} at most."
    return text, {
        "to": ({"type": "string", "pattern": "^[A-Z]{3}$"}, airport),
        "day": (DATE, day),
        "cabin": ({"enum": ["economy", "business", "first"]}, cabin),
        "max_price": ({"type": "integer"}, price),
    }


REPORTED = {"receipt": receipt, "booking": booking, "incident": incident, "contact": contact}
TUNING = {each.__name__: each for each in (parcel, review, meeting, payslip, ticket, listing, flight)}
CALLS = {"flight"}
"""The kinds whose schema is sent as a tool's parameters."""
