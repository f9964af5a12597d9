"""The closed word classes that the guards know."""


def _spellings(table: str) -> dict[str, str]:
    """Map each word of a comma-separated group to the group's first word."""
    return {word: words[0] for words in map(str.split, table.split(",")) for word in words}


NUMBERS = _spellings(
    """0 zero, 1 one first, 2 two second twice, 3 three third, 4 four fourth, 5 five fifth,
    6 six sixth, 7 seven seventh, 8 eight eighth, 9 nine ninth, 10 ten tenth, 11 eleven,
    12 twelve dozen, 13 thirteen, 14 fourteen, 15 fifteen, 16 sixteen, 17 seventeen, 18 eighteen,
    19 nineteen, 20 twenty, 30 thirty, 40 forty, 50 fifty, 60 sixty, 70 seventy, 80 eighty,
    90 ninety, 100 hundred, 1000 thousand, 1e6 million, 1e9 billion, 1e12 trillion, 0.5 half"""
)

UNITS = _spellings(
    """mg milligram milligrams, mcg microgram micrograms, gram grams, ml millilitre millilitres
    milliliter milliliters, kg kilo kilos kilogram kilograms, litre litres liter liters,
    oz ounce ounces, pound pounds lb lbs gbp £, gallon gallons, cup cups, tsp teaspoon teaspoons,
    tbsp tablespoon tablespoons, mm millimetre millimetres millimeter millimeters,
    cm centimetre centimetres centimeter centimeters, metre metres meter meters,
    km kilometre kilometres kilometer kilometers, inch inches, foot feet ft, mile miles, mph, kph,
    celsius centigrade °c, fahrenheit °f, kelvin, kb kilobyte kilobytes, mb megabyte megabytes,
    gb gigabyte gigabytes, tb terabyte terabytes, dollar dollars usd $, euro euros eur €,
    yen jpy ¥, rupee rupees inr ₹"""
)

# These are units only after a number: "how many days" is just "how long".
COUNTED_UNITS = _spellings(
    """second seconds sec secs s, minute minutes min mins, hour hours hr hrs h, day days, ms,
    week weeks, month months, year years yr yrs, am, pm, percent %, k, m, gram g, litre l,
    celsius c, fahrenheit f"""
)

DATES = _spellings(
    """monday mondays, tuesday tuesdays, wednesday wednesdays, thursday thursdays, friday fridays,
    saturday saturdays, sunday sundays, january jan, february feb, march, april apr, june, july,
    august aug, september sept, october oct, november nov, december dec, tomorrow, yesterday"""
)
PERIODS = frozenset("week weekend month quarter year season night".split())

BOUNDS = _spellings(
    """above over more greater exceeding beyond after least minimum older longer larger bigger,
    below under less fewer within before most maximum up younger shorter smaller"""
)

NEGATIONS = frozenset(
    """not no never none nothing neither nor without cannot except excluding non cant dont doesnt
    didnt isnt arent wasnt werent wont hasnt havent couldnt shouldnt wouldnt""".split()
)

# Each side of a pair contradicts the other side.
OPPOSITES = [
    tuple(frozenset(side.split()) for side in pair.split("/"))
    for pair in """enable activate/disable deactivate, import/export, upload/download,
    upgrade/downgrade, increase raise/decrease reduce, maximum max/minimum min, before/after,
    ascending/descending, encrypt encode/decrypt decode, buy/sell, add/remove, include/exclude,
    over above/under below, more most/less least fewer, highest largest biggest/lowest smallest,
    pause/resume, show/hide, internal/external, incoming inbound/outgoing outbound, men/women,
    pros advantages/cons disadvantages, best/worst, left/right, north/south, east/west,
    deposit/withdraw withdrawal, on/off, in/out,
    login/logout, start/stop, first/last""".split(",")
]
REVERSING_PREFIXES = ("un", "dis", "de", "non", "in", "im", "anti")

PERSONS = _spellings("my our, your, you, they their them, he his him, she her")
THIRD_PERSONS = frozenset("they he she".split())

ARTICLES = frozenset("a an the my your our".split())
SYMMETRIC_LINKS = frozenset("and or vs versus".split())
FUNCTION_WORDS = ARTICLES | frozenset(
    """i me we you it its this that these those there is are was were be been am do does did have
    has had can could will would how what which when where who why to of for in on at by from with
    about and or if so as please tell know need want like get s m d ve ll re""".split()
)
