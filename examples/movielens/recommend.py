"""Ask a server for films, and add one: python recommend.py URL"""

import sys

import cpu_tbe

STAR_WARS, THE_MATRIX, TOY_STORY = 260, 2571, 1


def show(heading, found):
    print(heading)
    for score, title in zip(found.scores, found.fields["title"], strict=True):
        print(f"{score:7.2f}  {title}")


with cpu_tbe.Client(sys.argv[1], "films") as films:
    user, options = {"history": [THE_MATRIX, STAR_WARS]}, {"k": 3, "fields": ["title"], "exclude_columns": ["history"]}
    show("After The Matrix and Star Wars:", films.recommend(user, **options))

    new_comedies = {"genres": "Comedy", "year": {"$gte": 2010}}
    show("Only comedies since 2010:", films.recommend(user, filter=new_comedies, **options))

    show("Like Toy Story:", films.recommend(like=TOY_STORY, k=3, fields=["title"]))

    films.update([{"movieId": 999_999, "title": "A New Film (2019)", "genres": ["Sci-Fi"], "year": 2019, "ratings": 0}])
    show("Since 2019, once a film is added:", films.recommend(user, filter={"year": {"$gte": 2019}}, **options))
