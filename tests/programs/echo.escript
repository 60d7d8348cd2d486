%% Erlang: echo.escript serve|FILE ADDRESS PORT. The client checks an echo of FILE.
-mode(compile).

main([Job, Host, Port]) ->
    {ok, Address} = inet:parse_address(Host),
    start(Job, Address, list_to_integer(Port), [binary, {packet, 4}, {active, true}]).

start("serve", Address, Port, Options) ->
    {ok, Listener} = gen_tcp:listen(Port, [{ip, Address} | Options]),
    {ok, Socket} = gen_tcp:accept(Listener),
    serve(Socket);
start(Path, Address, Port, Options) ->
    {ok, File} = file:open(Path, [read, raw, binary]),
    {ok, Socket} = gen_tcp:connect(Address, Port, Options),
    check(Socket, File).

serve(Socket) ->
    receive
        {tcp, Socket, Piece} -> ok = gen_tcp:send(Socket, Piece), serve(Socket);
        {tcp_closed, Socket} -> ok
    end.

check(Socket, File) ->
    case file:read(File, 16384) of
        eof -> ok;
        {ok, Piece} ->
            ok = gen_tcp:send(Socket, Piece),
            receive Echo -> {tcp, Socket, Piece} = Echo end,
            check(Socket, File)
    end.
