"""Real Spark, which needs Java and `pip install pyspark`. The tests that need neither read what it left in from_spark.

To write that folder again, run `python -m tests.files.test_spark`.
"""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.files.samples import X, close, recipe

pytestmark = pytest.mark.slow


def start_spark():
    sql = pytest.importorskip("pyspark.sql")
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {"spark.ui.enabled": False, "spark.sql.session.timeZone": "UTC", "spark.driver.bindAddress": "127.0.0.1"}
    return sql.SparkSession.builder.master("local[2]").config(map=settings).getOrCreate()


def write_orders(spark, folder):
    from pyspark.ml.linalg import Vectors

    features = [Vectors.dense(X[0].tolist()), Vectors.sparse(8, [2], [5.0])]
    rows = [
        ("007", "9999-12-31 00:00:00", X[0].tolist(), features[0]),
        ("042", "2020-01-02 03:04:05.678901", X[1].tolist(), features[1]),
    ]
    spark.createDataFrame(rows, ["shop", "text", "v", "features"]).selectExpr(
        "shop",
        "timestamp(text) as at",
        "to_timestamp_ntz(text) as wall",
        "array(named_struct('since', timestamp(text))) as history",
        "map('last', timestamp(text)) as events",
        "date'0001-01-01' as day",
        "cast(1.5 as decimal(30, 9)) as price",
        "cast(v as array<float>) as v",
        "features",
    ).coalesce(1).write.partitionBy("shop").parquet(str(folder))


@pytest.fixture(scope="module")
def spark():
    with start_spark() as spark:
        yield spark


# Spark's own libraries leave sockets open, and warn of each other's versions.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("column", "out_column"), [("v", None), ("features", None), ("features", "new")])
def test_spark_reads_every_other_column_as_it_wrote_it(spark, run, tmp_path, expected, column, out_column):
    write_orders(spark, tmp_path / "in")
    spark.conf.set("spark.sql.sources.partitionColumnTypeInference.enabled", False)
    before = spark.read.parquet(str(tmp_path / "in")).orderBy("shop")
    after = spark.read.parquet(str(run("in", "out.parquet", column=column, out_column=out_column)))
    name = out_column or column
    assert (
        after.drop(name).dtypes == before.drop(name).dtypes and dict(after.dtypes)[name] == dict(before.dtypes)[column]
    )
    assert after.drop(name).toJSON().collect() == before.drop(name).toJSON().collect()
    assert close([list(after.first()[name])], expected[:1])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_local", [False, True])
def test_the_recipe_is_one_udf(spark, server, repository, expected, is_local):
    from ffnserve import Client, LocalClient

    cells = [(number, x.tolist()) for number, x in enumerate(X)]
    frame = spark.createDataFrame([*cells, (50, None)], "id int, embedding array<float>").repartition(3)
    with LocalClient(repository, threads=1) if is_local else Client(server.url) as client:
        result = recipe("pandas_udf", client=client, frame=frame)["frame"]
        *found, null = [row["adapted"] for row in result.orderBy("id").collect()]
    assert null is None and close(np.array(found), expected)


if __name__ == "__main__":
    shutil.rmtree(folder := Path(__file__).parent / "from_spark", ignore_errors=True)
    write_orders(start_spark(), folder)
