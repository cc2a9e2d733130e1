"""Gives librdkafka a record every 20 ms, and prints when each was given and when it was acknowledged."""

import sys
import time

from confluent_kafka import Producer


def now_ms():
    return time.time_ns() // 1_000_000


def report(error, message):
    print(error or f"{message.value().decode()} {now_ms()}", flush=True)


brokers, topic = sys.argv[1:]
producer = Producer({"bootstrap.servers": brokers})
while True:
    producer.produce(topic, str(now_ms()), partition=0, on_delivery=report)
    due = time.monotonic() + 0.02
    while (left := due - time.monotonic()) > 0:
        producer.poll(max(left, 0.001))
