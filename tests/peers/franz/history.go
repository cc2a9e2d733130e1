package main

import (
	"context"
	"crypto/rand"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

var writer = flag.Int("writer", 0, "history: the number that this producer's values start with")

// Produces, consumes as two members of a group, and watches the group's offsets, printing each thing that it is told.
// SIGTERM ends the producing. tests/nemesis/ledger.rs reads the lines.
func history() {
	producing, _ := signal.NotifyContext(ctx, syscall.SIGTERM)
	go readAndCommit()
	go readAndCommit()
	go watchOffsets()
	client := connectToAll(kgo.RecordPartitioner(kgo.ManualPartitioner()))
	for number := 0; producing.Err() == nil; number++ {
		name := fmt.Sprintf("%d:%d", *writer, number)
		value := name + " " + rand.Text() + rand.Text() + rand.Text() + rand.Text()
		record := &kgo.Record{Value: []byte(value), Partition: int32(number % *partitions)}
		fmt.Println("sent", record.Partition, name)
		client.Produce(ctx, record, func(record *kgo.Record, err error) {
			if err != nil {
				fmt.Println("abandoned", name, err)
			} else {
				fmt.Println("acknowledged", record.Partition, name, record.Offset)
			}
		})
		time.Sleep(40 * time.Millisecond)
	}
	check(client.Flush(ctx))
	fmt.Println("flushed")
	select {}
}

// It looks for new leaders sooner than by default, or it would sit most faults out.
func connectToAll(options ...kgo.Opt) *kgo.Client {
	return must(kgo.NewClient(append(options, kgo.SeedBrokers(strings.Split(*broker, ",")...), kgo.MetadataMinAge(time.Second/2),
		kgo.DefaultProduceTopic(*topic), kgo.WithLogger(kgo.BasicLogger(os.Stderr, kgo.LogLevelWarn, nil)))...))
}

// Commits carry no sequence, so one that the kernel delivered after its connection was closed would rightly undo a later one.
func dialWithoutLinger(ctx context.Context, network, address string) (net.Conn, error) {
	connection, err := (&net.Dialer{Timeout: 10 * time.Second}).DialContext(ctx, network, address)
	if err == nil {
		err = connection.(*net.TCPConn).SetLinger(0)
	}
	return connection, err
}

// The timeouts are short, so that faults of a few seconds cause rebalances.
func readAndCommit() {
	client := connectToAll(kgo.ConsumerGroup(*topic), kgo.ConsumeTopics(*topic), kgo.DisableAutoCommit(),
		kgo.BlockRebalanceOnPoll(), kgo.Dialer(dialWithoutLinger),
		kgo.SessionTimeout(6*time.Second), kgo.HeartbeatInterval(time.Second), kgo.RebalanceTimeout(10*time.Second))
	for {
		fetches := client.PollFetches(ctx)
		fetches.EachError(func(_ string, partition int32, err error) { log.Printf("partition %d: %v", partition, err) })
		records, ends := fetches.Records(), map[int32]int64{}
		for _, record := range records {
			name, _, _ := strings.Cut(string(record.Value), " ")
			fmt.Println("read", record.Partition, name, record.Offset)
			ends[record.Partition] = record.Offset + 1
		}
		if len(records) > 0 && client.CommitRecords(ctx, records...) == nil {
			for partition, end := range ends {
				fmt.Println("committed", partition, end)
			}
		}
		client.AllowRebalance()
		time.Sleep(200 * time.Millisecond)
	}
}

func watchOffsets() {
	admin := kadm.NewClient(connectToAll())
	for range time.Tick(300 * time.Millisecond) {
		fmt.Println("asking")
		if offsets, err := admin.FetchOffsets(ctx, *topic); err == nil && offsets.Ok() {
			for partition := range int32(*partitions) {
				offset, _ := offsets.Lookup(*topic, partition)
				fmt.Println("told", partition, offset.At)
			}
		}
	}
}
