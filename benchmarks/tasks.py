"""The fixed mix of the benchmark `replies`. Changing a task makes its figures incomparable with earlier ones."""

from typing import NamedTuple


class Task(NamedTuple):
    turns: list[str]  # the user's and the assistant's, by turns
    is_sampled: bool


_ORDERS = '''def total_price(items, tax_rate):
    """Return the price of all items with tax."""
    subtotal = 0
    for item in items:
        if item["quantity"] <= 0:
            raise ValueError("quantity must be positive")
        subtotal += item["price"] * item["quantity"]
    discount = 0.1 if subtotal > 100 else 0
    return round(subtotal * (1 - discount) * (1 + tax_rate), 2)'''

_QUEUE = """class Queue {
  constructor(limit) {
    this.limit = limit;
    this.entries = [];
  }
  push(entry) {
    if (this.entries.length > this.limit) {
      throw new Error("the queue is full");
    }
    this.entries.push(entry);
  }
  pop() {
    return this.entries.shift();
  }
}"""

_FERRY = (
    "The ferry to Orsa Island leaves the north pier at 7:40 and 16:15 on weekdays, and only at 9:30 on weekends. The "
    "crossing takes fifty minutes. Bicycles travel free, but cars must be booked two days ahead, because the deck "
    "holds only twelve. In winter the afternoon boat is cancelled whenever the wind exceeds forty knots, and "
    "passengers with a return ticket may then stay at the harbour hostel at no charge. Dogs are allowed on the open "
    "deck only."
)

_ORCHARD = (
    "The town council voted on Tuesday to turn the old rail yard into a public orchard. The plan, which passed by "
    "seven votes to two, sets aside four hectares for apple and pear trees and keeps the engine shed as a covered "
    "market. Opponents said that the soil may still hold diesel and asked for a second survey. The mayor replied "
    "that the first survey found only traces, and that the top metre of soil will be replaced anyway. Planting is to "
    "begin next autumn, and the first harvest is expected five years later."
)

_PEOPLE = """[
  {"name": "Ines", "city": "Porto", "age": 34, "member": true},
  {"name": "Tomas", "city": "Brno", "age": 51, "member": false},
  {"name": "Aiko", "city": "Sendai", "age": 27, "member": true},
  {"name": "Femi", "city": "Ibadan", "age": 45, "member": true}
]"""

_LETTER = (
    "Thank you for you're letter of last week. We have now looked at the roof, and found that three of the tiles is "
    "cracked and that the gutter on the north side has come loose. Our workers can repair both on Thursday morning, if "
    "the wether stays dry. The work should take about four hours, and you do not need to be at home. Please let us "
    "know by Monday weather this suits you."
)

_TOOLS = """You solve tasks with tools. Answer with one Thought line and then one Action line in JSON.
Tools: get_weather(city, day) gives a forecast. final_answer(text) ends the task.
Task: Find which of Oslo, Lisbon and Vienna will be the warmest on Friday."""


def _action(thought, city):
    return f'Thought: {thought}\nAction: {{"tool": "get_weather", "arguments": {{"city": "{city}", "day": "Friday"}}}}'


TASKS = {
    "chat": Task(["Why does bread go stale faster in the fridge than on the counter?"], True),
    "advice": Task(["I start a new job next week and I am nervous. What should I do in the first days?"], True),
    "story": Task(["Write a short story about a lighthouse keeper who finds a locked box."], True),
    "write Python": Task(["Write a Python function that merges overlapping intervals in a list."], False),
    "write SQL": Task(
        ["Write SQL that creates tables for authors and books, and lists the books of each author."], True
    ),
    "edit Python": Task([f"Rename subtotal to net in this code. Reply with the whole code only.\n\n{_ORDERS}"], False),
    "edit JavaScript": Task(
        [f"This queue takes one entry too many. Fix that, and reply with the whole code only.\n\n{_QUEUE}"], False
    ),
    "answer": Task([f"{_FERRY}\n\nWhat are the rules for cars, and what happens in a winter storm?"], False),
    "summarise": Task([f"Summarise this report in three sentences.\n\n{_ORCHARD}"], True),
    "rewrite JSON": Task([f'Rename the key "city" to "town". Reply with the JSON only.\n\n{_PEOPLE}'], False),
    "proofread": Task([f"Correct the spelling and grammar. Reply with the whole text only.\n\n{_LETTER}"], False),
    "agent": Task(
        [
            _TOOLS,
            _action("I need the forecast for Oslo first.", "Oslo"),
            "Observation: 4 degrees, snow.",
            _action("Next I need the forecast for Lisbon.", "Lisbon"),
            "Observation: 17 degrees, sunny.",
        ],
        True,
    ),
}
