"""Tests of each SQL dialect on its database engine.

`scripts/test-sql` starts the servers and passes their ports in `JAXPOLICY_TEST_SERVERS`.
"""

import contextlib
import functools
import json
import os
import sqlite3

import duckdb
import pyarrow as pa
import pytest

from tests.deploy.policy_cases import (
    assert_matches_policy,
    fit_random_policy,
    generate_cases,
    make_mixed_frame,
)

PORTS = json.loads(os.environ.get("JAXPOLICY_TEST_SERVERS", "{}"))
_SQL_TYPES = {  # pandas dtype: (PostgreSQL type, MySQL type)
    "float64": ("DOUBLE PRECISION", "DOUBLE"),
    "float32": ("REAL", "FLOAT"),
    "Int64": ("BIGINT", "BIGINT"),
    "boolean": ("BOOLEAN", "BOOLEAN"),
    "category": ("INT", "INT"),
    "datetime64": ("TIMESTAMP", "DATETIME(6)"),
    "timedelta64": ("INTERVAL", None),
}


def query_sqlite(frame, sql):
    with contextlib.closing(sqlite3.connect(":memory:")) as database:
        frame.to_sql("data", database, index=False)
        return database.execute(f"SELECT {sql} FROM data").fetchall()


def query_duckdb(frame, sql):
    with duckdb.connect() as database:
        database.register("data", to_arrow_with_nans(frame))
        return database.execute(f"SELECT {sql} FROM data").fetchall()


def to_arrow_with_nans(frame):
    """Convert `frame` to an Arrow table in which NaN stays NaN instead of becoming NULL."""
    floats = {name: pa.array(frame[name].to_numpy()) for name in frame.select_dtypes("floating")}
    return pa.table({name: floats.get(name, pa.array(frame[name])) for name in frame})


def query_server(engine, frame, sql):
    is_mysql = engine != "postgresql"
    quote, columns = "`" if is_mysql else '"', []
    for name, values in frame.items():
        sql_type = _SQL_TYPES.get(str(values.dtype).split("[")[0], ["TEXT"] * 2)[is_mysql]
        if getattr(values.dtype, "tz", None):
            sql_type = sql_type if is_mysql else "TIMESTAMPTZ"
            frame = frame.assign(**{name: values.dt.tz_convert(None if is_mysql else "UTC")})
        columns.append(f"{quote}{name.replace(quote, 2 * quote)}{quote} {sql_type}")
    table = to_arrow_with_nans(frame) if engine == "postgresql" else pa.Table.from_pandas(frame)
    rows = [(index, *row.values()) for index, row in enumerate(table.to_pylist())]
    with connect_to_server(engine).cursor() as cursor:
        cursor.execute("DROP TABLE IF EXISTS data")
        cursor.execute(f"CREATE TABLE data (row_index INT, {', '.join(columns)})")
        placeholders = ", ".join(["%s"] * len(rows[0]))
        cursor.executemany(f"INSERT INTO data VALUES ({placeholders})", rows)
        cursor.execute(f"SELECT {sql} FROM data ORDER BY row_index")
        return cursor.fetchall()


@functools.cache
def connect_to_server(engine):
    connection_options = {"host": "127.0.0.1", "port": PORTS[engine], "autocommit": True}
    if engine == "postgresql":
        import psycopg

        return psycopg.connect(
            **connection_options, user="postgres", options="-c timezone=Asia/Tokyo"
        )
    import pymysql

    database = pymysql.connect(**connection_options, user="root")
    database.query("CREATE DATABASE IF NOT EXISTS policies CHARACTER SET utf8mb4")
    database.select_db("policies")
    return database


@functools.cache
def get_spark_session():
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False)
    return builder.config("spark.driver.host", "127.0.0.1").getOrCreate()


def to_spark(frame):
    table = to_arrow_with_nans(frame.astype({"code": "Int64"} if "code" in frame else {}))
    return get_spark_session().createDataFrame(table)


def query_spark(frame, sql):
    to_spark(frame).createOrReplaceTempView("data")
    return get_spark_session().sql(f"SELECT {sql} FROM data").collect()


QUERY_FUNCTIONS = {"sqlite": query_sqlite, "duckdb": query_duckdb} | {
    name: query_spark if name == "spark" else functools.partial(query_server, name)
    for name in PORTS
}


@pytest.mark.parametrize("column", make_mixed_frame(0).columns)
@pytest.mark.parametrize("engine", QUERY_FUNCTIONS)
def test_sql_matches_predict(engine, column):
    for policy, frame in generate_cases(column, 3 if engine == "spark" else 6):
        if column == "duration" and engine in ("sqlite", "mysql", "mariadb"):
            with pytest.raises(ValueError, match="'duration' holds durations"):
                policy.to_sql(engine)
            return

        def evaluate_export(doses, policy=policy, frame=frame):
            return (
                row[0] for row in QUERY_FUNCTIONS[engine](frame, policy.to_sql(engine, doses=doses))
            )

        assert_matches_policy(policy, frame, evaluate_export)


@pytest.mark.parametrize("engine", QUERY_FUNCTIONS)
def test_sql_accepts_integer_booleans_and_float32_columns(engine):
    frame = make_mixed_frame(1)[["flag", "tenths"]]
    stored = frame.astype({"flag": "Int64", "tenths": "float32"})
    for column in frame:
        policy = fit_random_policy(frame[[column]], seed=2)
        actual = QUERY_FUNCTIONS[engine](stored, policy.to_sql(engine))
        assert [row[0] for row in actual] == policy.predict(frame).tolist()


@pytest.mark.parametrize("engine", QUERY_FUNCTIONS)
def test_sql_raises_on_missing_column(engine):
    with pytest.raises(Exception, match="float32"):
        QUERY_FUNCTIONS[engine](
            make_mixed_frame(0)[["flag"]],
            fit_random_policy(make_mixed_frame(0)[["float32"]]).to_sql(engine),
        )


if "spark" in PORTS:

    @pytest.mark.parametrize("column", make_mixed_frame(0).columns[1:])
    def test_assign_on_spark_frame_matches_predict(column):
        for policy, frame in generate_cases(column, 3):

            def evaluate_export(doses, policy=policy, frame=frame):
                return policy.assign(to_spark(frame), doses=doses).toPandas()["action"]

            assert_matches_policy(policy, frame, evaluate_export)
