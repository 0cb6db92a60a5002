"""The prompts of a class that has only a name."""

# A slash alone does not mark synonyms: a class may be "N/A" or "1/2 inch".
_OBJECTS365_V1_SYNONYMS = {
    "barrel/bucket",
    "blackboard/whiteboard",
    "bread/bun",
    "cabinet/shelf",
    "cutting/chopping board",
    "pen/pencil",
    "picture/frame",
    "pot/pan",
    "router/modem",
    "shampoo/shower gel",
    "tape measure/ruler",
    "tortoise/turtle",
    "towel/napkin",
    "trash bin/can",
}


def prompts_of_name(name: str) -> list[str]:
    """Split a name of Objects365 v1 at its slash, as YOLO-World's authors do. Any other name is its own prompt."""
    return name.split("/") if name.lower() in _OBJECTS365_V1_SYNONYMS else [name]
