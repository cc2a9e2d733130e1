// Franz drives a broker with the franz-go client, on its default settings unless a flag says otherwise.
//
//	franz produce  sends each KEY<tab>VALUE line of standard input
//	franz consume  prints OFFSET, TIMESTAMP, HEADERS, KEY and VALUE, with tabs between them
//	franz create   creates the topic
//	franz delete   deletes the topic
//	franz fleet    runs the benchmark's fleet workload
//	franz history  runs the Kafka clients of tests/nemesis
//
// For "group" and "administer", see tests/peers/lifecycle.rs.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"log"
	"os"
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

var (
	broker     = flag.String("broker", "", "HOST:PORT of the broker")
	topic      = flag.String("topic", "", "name of the topic")
	codec      = flag.String("codec", "", "produce: none, gzip, snappy, lz4 or zstd")
	header     = flag.String("header", "", "produce: NAME=VALUE to put on every record")
	count      = flag.Int("count", 1, "consume: how many records of partition 0 to print")
	fromTimeMs = flag.Int64("from-time", -1, "consume: start at this time, in milliseconds since 1970")
	partitions = flag.Int("partitions", 1, "create: number of partitions")
)

var codecs = map[string]kgo.CompressionCodec{
	"none":   kgo.NoCompression(),
	"gzip":   kgo.GzipCompression(),
	"snappy": kgo.SnappyCompression(),
	"lz4":    kgo.Lz4Compression(),
	"zstd":   kgo.ZstdCompression(),
}

var ctx = context.Background()

func main() {
	commands := map[string]func(){
		"produce": produce, "consume": consume, "create": createTopic, "delete": deleteTopic, "fleet": fleet,
		"group": consumeInGroup, "administer": administer, "history": history,
	}
	if len(os.Args) < 2 || commands[os.Args[1]] == nil {
		log.Fatal("usage: franz produce|consume|create|delete|fleet|group|administer|history -broker HOST:PORT -topic NAME")
	}
	check(flag.CommandLine.Parse(os.Args[2:]))
	commands[os.Args[1]]()
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func connect(options ...kgo.Opt) *kgo.Client {
	options = append(options, security()...)
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(*broker), kgo.DefaultProduceTopic(*topic))...)
	check(err)
	return client
}

func produce() {
	var options []kgo.Opt
	if *codec != "" {
		chosen, known := codecs[*codec]
		if !known {
			log.Fatalf("unknown codec %q", *codec)
		}
		options = append(options, kgo.ProducerBatchCompression(chosen))
	}
	var headers []kgo.RecordHeader
	if name, value, found := strings.Cut(*header, "="); found {
		headers = append(headers, kgo.RecordHeader{Key: name, Value: []byte(value)})
	}
	var records []*kgo.Record
	lines := bufio.NewScanner(os.Stdin)
	for lines.Scan() {
		key, value, _ := strings.Cut(lines.Text(), "\t")
		records = append(records, &kgo.Record{Key: []byte(key), Value: []byte(value), Headers: headers})
	}
	check(lines.Err())
	check(connect(options...).ProduceSync(ctx, records...).FirstErr())
}

func consume() {
	start := kgo.NewOffset().AtStart()
	if *fromTimeMs >= 0 {
		start = kgo.NewOffset().AfterMilli(*fromTimeMs)
	}
	client := connect(kgo.ConsumePartitions(map[string]map[int32]kgo.Offset{*topic: {0: start}}))
	for left := *count; left > 0; {
		fetches := client.PollRecords(ctx, left)
		check(fetches.Err())
		fetches.EachRecord(func(record *kgo.Record) {
			var headers []string
			for _, header := range record.Headers {
				headers = append(headers, header.Key+"="+string(header.Value))
			}
			fmt.Printf("%d\t%d\t%s\t%s\t%s\n", record.Offset, record.Timestamp.UnixMilli(),
				strings.Join(headers, ","), record.Key, record.Value)
			left--
		})
	}
}

func createTopic() {
	wanted := kmsg.NewCreateTopicsRequestTopic()
	wanted.Topic, wanted.NumPartitions, wanted.ReplicationFactor = *topic, int32(*partitions), -1
	request := kmsg.NewPtrCreateTopicsRequest()
	request.Topics = append(request.Topics, wanted)
	response, err := request.RequestWith(ctx, connect())
	check(err)
	check(kerr.ErrorForCode(response.Topics[0].ErrorCode))
}

func deleteTopic() {
	unwanted := kmsg.NewDeleteTopicsRequestTopic()
	unwanted.Topic = topic
	request := kmsg.NewPtrDeleteTopicsRequest()
	request.TopicNames = []string{*topic}
	request.Topics = append(request.Topics, unwanted)
	response, err := request.RequestWith(ctx, connect())
	check(err)
	check(kerr.ErrorForCode(response.Topics[0].ErrorCode))
}
