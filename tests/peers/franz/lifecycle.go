package main

import (
	"fmt"
	"os/signal"
	"strings"
	"syscall"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func consumeInGroup() {
	running, _ := signal.NotifyContext(ctx, syscall.SIGTERM)
	client := connect(kgo.ConsumerGroup(*topic), kgo.ConsumeTopics(*topic))
	for running.Err() == nil {
		client.PollFetches(running).EachRecord(func(record *kgo.Record) { fmt.Println(string(record.Value)) })
	}
	client.Close()
}

func administer() {
	admin := kadm.NewClient(connect())
	fmt.Println("brokers", len(must(admin.ListBrokers(ctx))))
	fmt.Println("groups", strings.Join(must(admin.ListGroups(ctx)).Groups(), " "))
	fmt.Println("members", len(must(admin.DescribeGroups(ctx, *topic))[*topic].Members))
	var committed, records int64
	must(admin.FetchOffsets(ctx, *topic)).Each(func(offset kadm.OffsetResponse) { committed += offset.At })
	must(admin.ListEndOffsets(ctx, *topic)).Each(func(end kadm.ListedOffset) { records += end.Offset })
	fmt.Printf("committed %d\nrecords %d\n", committed, records)
	must(admin.DeleteGroup(ctx, *topic))
	must(admin.DeleteTopic(ctx, *topic))

	must(admin.CreateTopic(ctx, 2, -1, map[string]*string{"retention.ms": kadm.StringPtr("1000000")}, "made"))
	must(admin.UpdatePartitions(ctx, 3, "made"))
	change := kadm.AlterConfig{Name: "retention.ms", Value: kadm.StringPtr("2000000")}
	must(admin.AlterTopicConfigs(ctx, []kadm.AlterConfig{change}, "made"))
	for _, config := range must(admin.DescribeTopicConfigs(ctx, "made"))[0].Configs {
		if config.Key == change.Name {
			fmt.Println(config.Key, config.MaybeValue())
		}
	}
}
