"""The ten best films that one user has not rated: python recommend.py MOVIES_CSV RATINGS_CSV USER_ID URL"""

import sys

from data import read_films, read_histories

import cpu_tbe

titles = {int(film["movieId"]): film["title"] for film in read_films(sys.argv[1])}
history = read_histories(sys.argv[2])[sys.argv[3]]

with cpu_tbe.Client(sys.argv[4], "films") as client:
    best = client.search("films", [{"history": history}], output="query", k=10, exclude=[history])

print(f"user {sys.argv[3]} rated {len(history):,} films; the best of the other {len(titles) - len(history):,}:")
for film, score in zip(best.ids[0], best.scores[0], strict=True):
    print(f"{score:.3f}  {titles[film]}")
