"""A made-up table with every kind of column."""

import numpy as np
import pandas as pd

LABELS = ["Très bien", "None", "so-so"]


def orders(rows=150, seed=0):
    """`Rating` follows from the price, the colour, the date and the note together."""
    rng = np.random.default_rng(seed)
    price = rng.uniform(900, 3000, rows).round(2)
    colour = rng.choice(["Red", "Dark Green", "Blé"], rows)
    day = pd.Timestamp("2023-01-01") + pd.to_timedelta(rng.integers(0, 700, rows), unit="D")
    mood = rng.choice(["lovely", "awful"], rows)
    filler = rng.choice(["box", "parcel", "crate", "bag", "tin", "jar", "sack"], (rows, 3))
    merit = (price - 1950) / 400 + (colour == "Red") + (mood == "lovely") + (day.year == 2024)
    return pd.DataFrame(
        {
            "Order ID": np.arange(rows) + 7000,
            "Unit Price": price,
            "Weight": np.where(rng.random(rows) < 0.2, np.nan, rng.normal(5, 1, rows).round(1)),
            "Colour": colour,
            "Shop": [f"S{number}" for number in rng.integers(0, 30, rows)],
            "Size": rng.choice(["1", "2", "3+"], rows),
            "Gift": rng.random(rows) < 0.5,
            "Ordered On": day,
            "Note": [f"{one}, {' '.join(rest)}" for one, rest in zip(mood, filler, strict=True)],
            "Country": "FR",
            "Rating": np.array(LABELS)[np.digitize(merit, [0.5, 2.2])],
        }
    )


def deliveries(rows=120, seed=0):
    """Cells as people write them, with a rare town. `Cost` rises with every column."""
    rng = np.random.default_rng(seed)
    share, mass = rng.integers(1, 100, rows), rng.uniform(1, 900, rows).round(1)
    price, views = rng.uniform(1, 9000, rows).round(2), rng.integers(1, 900, rows)
    day, hour = rng.integers(0, 700, rows), rng.integers(0, 24, rows)
    insured, town = rng.random(rows) < 0.3, rng.zipf(1.6, rows) % 40
    cost = share / 10 + mass / 90 + price / 900 + views / 90 + day / 70 + hour / 2 + 9 * insured
    return pd.DataFrame(
        {
            "Share": [f"{one}%" for one in share],
            "Mass": [f"{one} kg" for one in mass],
            "Price": [f"{one:,.2f}".translate(str.maketrans(",.", ".,")) for one in price],
            "Views": [f"{one}K" for one in views],
            "Day": (pd.Timestamp("2023-01-01") + pd.to_timedelta(day, "D")).strftime("%d/%m/%Y"),
            "Hour": [f"{one}:30" for one in hour],
            "Insured": np.where(insured, "yes", "no"),
            "Town": [f"town {one}" for one in town],
            "Cost": (cost + town % 3).round(2),
        }
    )
