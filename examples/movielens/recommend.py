"""Rank every film for one user: python recommend.py MOVIES_CSV RATINGS_CSV USER_ID URL"""

import sys

from data import read_films, read_histories

import cpu_tbe

FILMS_PER_REQUEST = 5000

history = read_histories(sys.argv[2])[sys.argv[3]]
seen = set(history)
films, scores = [film for film in read_films(sys.argv[1]) if film["movieId"] not in seen], []

with cpu_tbe.Client(sys.argv[4], "films") as client:
    for start in range(0, len(films), FILMS_PER_REQUEST):
        batch = [{key: film[key] for key in ("movieId", "genres")} for film in films[start : start + FILMS_PER_REQUEST]]
        # As context, the history is sent and pooled once for all the films.
        scores.extend(client.predict(batch, context={"history": history}).predictions)

print(f"user {sys.argv[3]} rated {len(history):,} films; the best of the other {len(films):,}:")
for score, film in sorted(zip(scores, films, strict=True), key=lambda pair: -pair[0])[:10]:
    print(f"{score:.3f}  {film['title']}")
